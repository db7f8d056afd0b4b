import static java.lang.foreign.ValueLayout.ADDRESS;
import static java.lang.foreign.ValueLayout.JAVA_INT;
import static java.lang.foreign.ValueLayout.JAVA_LONG;

import java.lang.foreign.Arena;
import java.lang.foreign.FunctionDescriptor;
import java.lang.foreign.Linker;
import java.lang.foreign.MemorySegment;
import java.lang.invoke.MethodHandles;

/** Calls the C library's qsort, which calls back, through the foreign function API of Java 22. */
public class Foreign {
    static volatile long sink;

    static int compare(MemorySegment left, MemorySegment right) {
        for (int i = 0; i < 2000; i++) sink += i;
        return 0;
    }

    public static void main(String[] args) throws Throwable {
        Linker linker = Linker.nativeLinker();
        var sort = linker.downcallHandle(linker.defaultLookup().find("qsort").get(),
                                         FunctionDescriptor.ofVoid(ADDRESS, JAVA_LONG, JAVA_LONG, ADDRESS));
        var type = FunctionDescriptor.of(JAVA_INT, ADDRESS, ADDRESS);
        var compare = MethodHandles.lookup().findStatic(Foreign.class, "compare", type.toMethodType());
        MemorySegment callback = linker.upcallStub(compare, type, Arena.global());
        sort.invokeExact(Arena.global().allocate(40_000), 10_000L, 4L, callback);
    }
}
