import jakarta.servlet.http.HttpServlet;
import jakarta.servlet.http.HttpServletRequest;
import jakarta.servlet.http.HttpServletResponse;
import java.io.IOException;
import java.io.PrintWriter;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.Base64;
import java.util.Comparator;
import java.util.stream.IntStream;
import org.apache.catalina.Context;
import org.apache.catalina.startup.Tomcat;

/** A page served by Tomcat on loopback. It prints its port, and ends with its standard input. */
public class Shop extends HttpServlet {
    @Override
    protected void doGet(HttpServletRequest request, HttpServletResponse response) throws IOException {
        response.setContentType("text/html;charset=UTF-8");
        PrintWriter page = response.getWriter();
        IntStream.range(0, 40).mapToObj(item -> String.format("item %d: %s", item, tag(item)))
            .sorted(Comparator.comparing(row -> row.replaceAll("[0-9 ]+", "")))
            .forEach(page::println);
    }

    static String tag(int item) {
        try {
            byte[] digest = MessageDigest.getInstance("SHA-256").digest(new byte[item]);
            return Base64.getEncoder().encodeToString(digest);
        } catch (NoSuchAlgorithmException problem) {
            throw new AssertionError(problem);
        }
    }

    public static void main(String[] args) throws Exception {
        Tomcat tomcat = new Tomcat();
        tomcat.setBaseDir(args[0]);
        tomcat.setPort(0);
        tomcat.getConnector().setProperty("address", "127.0.0.1");
        Context context = tomcat.addContext("", null);
        Tomcat.addServlet(context, "shop", new Shop());
        context.addServletMappingDecoded("/", "shop");
        tomcat.start();
        System.err.println("port " + tomcat.getConnector().getLocalPort());
        System.in.read();
        System.exit(0);
    }
}
