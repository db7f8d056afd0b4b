public class Prog {
    static int result;

    static int spin(int n) {
        int x = n;
        while (n > 0) {
            x = x * x + n--;
        }
        return x;
    }

    static int middle(int n) {
        return spin(n) + 1;
    }

    static int outer(int n) {
        return middle(n) + 1;
    }

    public static void main(String[] arguments) {
        for (int round = 0; round < 12; round++) {
            result += outer(100_000_000);
        }
    }
}
