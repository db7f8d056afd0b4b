import java.io.Serializable;
import java.lang.management.ManagementFactory;
import java.lang.management.ThreadMXBean;
import java.util.ArrayDeque;
import java.util.HashSet;
import java.util.RandomAccess;
import java.util.TreeSet;
import java.util.zip.CRC32;

/**
 * Spends its time in short calls, stubs, intrinsics and barriers. A method whose name ends in N is
 * only called by one whose name ends in N - 1. The argument is the CPU time in milliseconds.
 */
public class Levels extends Thread {
    static final Step[] STEPS = {new Copy(), new Clock(), new Store(), new Check(), new Cast(),
                                 new Raise(), new Sum(), new Spread()};
    static final RuntimeException PROBLEM = new IllegalStateException();
    static final Object[] OLD = new Object[1 << 18];
    static final Object[] KINDS = {"", new HashSet<Object>(), new TreeSet<Object>(), 1L,
                                   new ArrayDeque<Object>()};
    static final byte[] BYTES = new byte[600];
    static long millis, sink;

    interface Step {
        long step2(int turn);
    }

    static class Copy implements Step {
        public long step2(int turn) {
            System.arraycopy(BYTES, 0, BYTES, 300, 200 + turn % 64);
            System.arraycopy(OLD, turn & 0xffff, OLD, turn >> 3 & 0xffff, 8);
            return turn;
        }
    }

    static class Clock implements Step {
        public long step2(int turn) {
            return System.nanoTime() + (long) Math.log(turn);
        }
    }

    static class Store implements Step {
        public long step2(int turn) {
            OLD[turn * 31 & 0x3ffff] = new long[turn & 31];
            return OLD[turn * 17 & 0x3ffff] == KINDS ? 1 : 0;
        }
    }

    static class Check implements Step {
        public long step2(int turn) {
            try {
                return length3(turn % 4096 < 8 ? null : BYTES);
            } catch (NullPointerException expected) {
                return 0;
            }
        }

        long length3(byte[] bytes) {
            return bytes.length;
        }
    }

    static class Cast implements Step {
        public long step2(int turn) {
            Object kind = KINDS[turn % KINDS.length];
            return (kind instanceof Serializable ? 1 : 0) + (kind instanceof RandomAccess ? 1 : 0);
        }
    }

    static class Raise implements Step {
        public long step2(int turn) {
            try {
                return pass3(turn);
            } catch (IllegalStateException expected) {
                return 0;
            }
        }

        synchronized long pass3(int turn) {
            return raise4(turn) + 1;
        }

        long raise4(int turn) {
            if (turn % 256 < 8)
                throw PROBLEM;
            return turn;
        }
    }

    static class Sum implements Step {
        final CRC32 crc = new CRC32();

        public long step2(int turn) {
            crc.update(BYTES, 0, BYTES.length);
            return crc.getValue();
        }
    }

    static class Spread implements Step {
        public long step2(int turn) {
            return many3(turn, 1, 2, 3, 4, 5, 6, 7, 8);
        }

        long many3(long a, long b, long c, long d, long e, long f, long g, long h, long i) {
            return interpreted4(a, b, c, d, e, f, g, h + i) + 1;
        }

        /** The test keeps this method from being compiled. */
        long interpreted4(long a, long b, long c, long d, long e, long f, long g, long h) {
            return last5(a, b, c, d, e, f, g, h) + 1;
        }

        long last5(long a, long b, long c, long d, long e, long f, long g, long h) {
            return a + b + c + d + e + f + g + h;
        }
    }

    static long choose1(int turn) {
        return STEPS[turn % STEPS.length].step2(turn) + 1;
    }

    static void repeat0(int first) {
        for (int i = 0; i < 4096; i++)
            sink += choose1(first + i & 0xfffffff);
    }

    @Override
    public void run() {
        ThreadMXBean clock = ManagementFactory.getThreadMXBean();
        long end = clock.getCurrentThreadCpuTime() + millis * 1_000_000;
        repeat0(0);
        setName("burn");
        for (int turn = 0; clock.getCurrentThreadCpuTime() < end; turn += 4096)
            repeat0(turn);
        setName("rest");
    }

    public static void main(String[] args) {
        millis = Long.parseLong(args[0]);
        new Levels().start();
    }
}
