import java.io.PrintStream;
import java.lang.invoke.MethodHandle;
import java.lang.invoke.MethodHandles;
import java.lang.invoke.MethodType;
import java.lang.reflect.Proxy;
import java.util.Random;
import java.util.function.IntConsumer;
import java.util.stream.IntStream;

/**
 * Wanders through many shapes of call. At each stop it prints its backtrace, and then burns or sleeps
 * under the thread name "stopN". The arguments are the JNI library, "burn" or "sleep", the number of
 * stops, and the number of silent walks before each, which get the code compiled.
 */
public class Wander extends Thread {
    static final Random RANDOM = new Random(1);
    static final MethodHandle WALK = findWalk();
    static final Shape[] SHAPES = {new Mühle(), new Locked(), new Thrower(), new Deep()};
    static final IntConsumer PROXY = (IntConsumer) Proxy.newProxyInstance(
        Wander.class.getClassLoader(), new Class<?>[] {IntConsumer.class}, (proxy, method, args) -> {
            walk((Integer) args[0]);
            return null;
        });
    static PrintStream out;
    static boolean sleeps;
    static int stops, silentWalks, stop = -1;
    static volatile long sink;

    interface Shape {
        void visit(int depth);
    }

    static class Mühle implements Shape {
        public void visit(int depth) {
            \uD835\uDC65(depth, 1, 2, 3, 4, 5, 6, 7.0);
        }

        void \uD835\uDC65(int depth, long a, long b, long c, long d, long e, long f, double g) {
            walk(depth);
        }
    }

    static class Locked implements Shape {
        public synchronized void visit(int depth) {
            walk(depth);
        }
    }

    static class Thrower implements Shape {
        static final RuntimeException PROBLEM = new IllegalStateException();

        public void visit(int depth) {
            try {
                throw PROBLEM;
            } catch (IllegalStateException expected) {
                walk(depth);
            }
        }
    }

    static class Deep implements Shape {
        public void visit(int depth) {
            descend(30, depth);
        }

        void descend(int left, int depth) {
            if (left > 0)
                descend(left - 1, depth);
            else
                walk(depth);
        }
    }

    static MethodHandle findWalk() {
        try {
            MethodType type = MethodType.methodType(void.class, int.class);
            return MethodHandles.lookup().findStatic(Wander.class, "walk", type);
        } catch (ReflectiveOperationException problem) {
            throw new AssertionError(problem);
        }
    }

    static native void throughC(int depth);

    static void walk(int depth) {
        try {
            switch (depth == 0 ? -1 : RANDOM.nextInt(9)) {
            case -1:
                arrive();
                break;
            case 0:
                WALK.invokeExact(depth - 1);
                break;
            case 1:
                Wander.class.getDeclaredMethod("walk", int.class).invoke(null, depth - 1);
                break;
            case 2:
                IntStream.of(depth).map(value -> value - 1).forEach(Wander::walk);
                break;
            case 3:
                throughC(depth - 1);
                break;
            case 4:
                PROXY.accept(depth - 1);
                break;
            default:
                SHAPES[RANDOM.nextInt(SHAPES.length)].visit(depth - 1);
            }
        } catch (Throwable problem) {
            throw new AssertionError(problem);
        }
    }

    static void arrive() throws InterruptedException {
        if (stop < 0)
            return;
        StringBuilder line = new StringBuilder();
        for (StackTraceElement call : new Throwable().getStackTrace())
            line.append(call.getClassName() + "." + call.getMethodName() + " " + call.getFileName()
                        + " " + call.getLineNumber() + ";");
        out.println(line);
        currentThread().setName("stop" + stop);
        if (sleeps)
            sleep(15);
        for (int i = 0; i < 1_000_000 && !sleeps; i++)
            sink += i;
        currentThread().setName("between");
    }

    @Override
    public void run() {
        for (int i = 0; i < stops * (silentWalks + 1); i++) {
            stop = i % (silentWalks + 1) == silentWalks ? i / (silentWalks + 1) : -1;
            walk(1 + RANDOM.nextInt(8));
        }
    }

    public static void main(String[] args) throws Exception {
        out = new PrintStream(System.out, true, "UTF-8");
        System.load(args[0]);
        sleeps = args[1].equals("sleep");
        stops = Integer.parseInt(args[2]);
        silentWalks = Integer.parseInt(args[3]);
        new Wander().start();
    }
}
