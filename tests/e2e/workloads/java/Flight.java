import java.nio.file.Paths;
import jdk.jfr.consumer.RecordedEvent;
import jdk.jfr.consumer.RecordedFrame;
import jdk.jfr.consumer.RecordingFile;

/** Prints the samples of a flight recording: a thread's name, and then its methods from the leaf. */
public class Flight {
    public static void main(String[] args) throws Exception {
        try (RecordingFile file = new RecordingFile(Paths.get(args[0]))) {
            while (file.hasMoreEvents()) {
                RecordedEvent event = file.readEvent();
                if (!event.getEventType().getName().equals("jdk.ExecutionSample"))
                    continue;
                StringBuilder line = new StringBuilder(event.getThread("sampledThread").getJavaName());
                for (RecordedFrame frame : event.getStackTrace().getFrames())
                    line.append(";" + frame.getMethod().getType().getName() + "."
                                + frame.getMethod().getName());
                System.out.println(line);
            }
        }
    }
}
