/** Virtual threads that work and yield at the bottom of a chain of calls. It needs Java 21. */
public class Virtual {
    static volatile long sink;

    static void work3() {
        for (int i = 0; i < 20_000; i++) sink += i;
    }

    static void pause2() {
        for (int i = 0; i < 10; i++) {
            Thread.yield();
            work3();
        }
    }

    static void descend1(int left) {
        if (left > 0)
            descend1(left - 1);
        else
            pause2();
    }

    static void task0() {
        descend1(100);
    }

    public static void main(String[] args) throws InterruptedException {
        for (int i = 0; i < 400; i++) {
            Thread first = Thread.startVirtualThread(Virtual::task0);
            Thread.startVirtualThread(Virtual::task0).join();
            first.join();
        }
    }
}
