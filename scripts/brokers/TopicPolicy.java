import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/**
 * Stands in for a hosted cluster's limits. Each line of the rules' file is "KEY MIN MAX MESSAGE", and a new topic that
 * sets KEY outside that range is refused with the message.
 */
public class TopicPolicy implements CreateTopicPolicy {
    @Override
    public void validate(RequestMetadata request) {
        for (String rule : rules()) {
            String[] parts = rule.split(" ", 4);
            String value = request.configs().get(parts[0]);
            if (value == null) {
                continue;
            }
            double number = Double.parseDouble(value);
            if (number < Double.parseDouble(parts[1]) || number > Double.parseDouble(parts[2])) {
                throw new PolicyViolationException(parts[3]);
            }
        }
    }

    private static List<String> rules() {
        try {
            return Files.readAllLines(Path.of(System.getProperty("topic.rules")));
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    @Override
    public void configure(Map<String, ?> configs) {}

    @Override
    public void close() {}
}
