import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Paths;

/**
 * Loads, compiles, deoptimises and unloads one class after another, so that the addresses of methods
 * and of code are reused. The class GenNNNN runs under the thread name GenNNNN. The arguments are the
 * file of Gen0000 and the number of classes.
 */
public class Churn extends ClassLoader {
    public static void main(String[] args) throws Exception {
        byte[] file = Files.readAllBytes(Paths.get(args[0]));
        String template = new String(file, StandardCharsets.ISO_8859_1);
        for (int i = 1; i <= Integer.parseInt(args[1]); i++) {
            String name = String.format("Gen%04d", i);
            byte[] bytes = template.replace("Gen0000", name).getBytes(StandardCharsets.ISO_8859_1);
            Class<?> generated = new Churn().defineClass(name, bytes, 0, bytes.length);
            Thread thread = new Thread((Runnable) generated.getConstructor().newInstance(), name);
            thread.start();
            thread.join();
            System.gc();
        }
    }
}
