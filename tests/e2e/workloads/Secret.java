// SECRET: tests/e2e/test_privacy.py replaces that word, and gives it as an argument too.
import java.lang.management.ManagementFactory;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.zip.Deflater;

public class Secret {
    static final String CONSTANT = "SECRET", WIDE = "\u20acSECRET";
    static volatile long sink;

    @interface Label {
        String value();
    }

    /** The JVM's native frames lie between this initialiser and the code that needs it. */
    static class Late {
        static {
            evaluated("SECRET", 1, 2);
        }
    }

    static long cpuNanos() {
        return ManagementFactory.getThreadMXBean().getCurrentThreadCpuTime();
    }

    /** The numbers are parts of the secret, and lie in registers and on the stack. */
    static void evaluated(String value, long first, long second) {
        for (long end = cpuNanos() + 200_000_000; cpuNanos() < end;) {
            for (int i = 0; i < 20_000; i++)
                sink = (sink ^ first) + second;
            Deflater deflater = new Deflater();
            deflater.setInput((value + WIDE).getBytes());
            deflater.finish();
            deflater.deflate(new byte[256]);
            deflater.end();
        }
    }

    @Label("SECRET")
    static String keep_secret(String argument) throws InterruptedException {
        ByteBuffer bytes = ByteBuffer.wrap(argument.getBytes()).order(ByteOrder.LITTLE_ENDIAN);
        long first = bytes.getLong(), second = bytes.getLong();
        evaluated(System.getenv("PASSWORD"), first, second);
        new Late();
        Thread.sleep(20);
        return CONSTANT;
    }

    public static void main(String[] arguments) throws InterruptedException {
        System.out.println(keep_secret(arguments[0]));
    }
}
