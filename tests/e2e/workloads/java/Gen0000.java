/** The template of the classes that Churn loads. */
public class Gen0000 implements Runnable {
    static long sink;

    static long spin2(long turns) {
        long x = turns;
        while (turns > 0) x = x * 31 + (x >> 3) + turns--;
        return x;
    }

    /** The first long turn takes a branch that the compiled code lacks. */
    static long turn1(int turn) {
        return turn < 20_000 ? spin2(10) : spin2(400_000) + 1;
    }

    public void run() {
        for (int turn = 0; turn < 20_050; turn++) sink += turn1(turn);
    }
}
