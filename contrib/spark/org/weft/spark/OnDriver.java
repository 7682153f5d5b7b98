package org.weft.spark;

import java.util.Arrays;
import java.util.Map;
import java.util.Optional;
import java.util.ResourceBundle;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.stream.Stream;
import org.apache.spark.SparkConf;
import org.apache.spark.SparkContext;
import org.apache.spark.api.plugin.DriverPlugin;
import org.apache.spark.api.plugin.PluginContext;
import org.apache.spark.scheduler.SparkListener;
import org.apache.spark.scheduler.SparkListenerExecutorRemoved;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Decides whether the application can use Weft, and tells executors where the others are. */
final class OnDriver implements DriverPlugin {
    /** Present in what the executors are given if they are to start. */
    static final String GO = "go";

    // An executor's message is an array of strings: one of these, its subject, and any more.
    static final String REGISTER = "register";
    static final String LOCATE = "locate";
    static final String COMPLAIN = "complain";

    private static final Logger LOG = LoggerFactory.getLogger(WeftPlugin.class);

    private final Map<String, String[]> locations = new ConcurrentHashMap<>();
    private final Set<String> complaints = ConcurrentHashMap.newKeySet();

    @Override
    public Map<String, String> init(SparkContext spark, PluginContext context) {
        Optional<String> obstacle = spark.isLocal()
                                        ? Optional.of("in local mode no block is remote")
                                        : findObstacle(context.conf(), spark.version());
        if (obstacle.isPresent()) {
            LOG.warn("Shuffle stays on Netty: {}", obstacle.get());
            return Map.of();
        }
        spark.addSparkListener(new SparkListener() {
            @Override
            public void onExecutorRemoved(SparkListenerExecutorRemoved removed) {
                locations.remove(removed.executorId());
            }
        });
        LOG.info("Shuffle blocks are fetched over Weft");
        return Map.of(GO, "");
    }

    static Optional<String> findObstacle(SparkConf conf, String version) {
        String builtFor = ResourceBundle.getBundle("org.weft.build").getString("spark");
        if (!release(version).equals(release(builtFor)))
            return Optional.of("weft-spark.jar relies on the internals of Spark " +
                               release(builtFor) + ", and this is " + version +
                               ". Build Weft with this SPARK_HOME");
        if (WeftClient.meansOff(conf.get(WeftClient.ENABLED, "")))
            return Optional.of(WeftClient.ENABLED + " is false");
        if (isOn(conf, "spark.shuffle.service.enabled"))
            return Optional.of(
                "spark.shuffle.service.enabled is on, and that service speaks only Netty");
        return Stream
            .of("spark.authenticate", "spark.authenticate.enableSaslEncryption",
                "spark.network.crypto.enabled", "spark.ssl.rpc.enabled")
            .filter(setting -> isOn(conf, setting))
            .findFirst()
            .map(setting -> setting + " is on, and Weft would bypass it");
    }

    /** Spark also takes a reference to a variable here, which might mean true. */
    private static boolean isOn(SparkConf conf, String setting) {
        return !WeftClient.meansOff(conf.get(setting, "false"));
    }

    /** 4.1 for 4.1.2. */
    private static String release(String version) {
        return version.replaceFirst("^(\\d+\\.\\d+).*", "$1");
    }

    @Override
    public Object receive(Object message) {
        String[] words = (String[])message;
        if (words[0].equals(REGISTER))
            locations.put(words[1], Arrays.copyOfRange(words, 2, words.length));
        else if (words[0].equals(LOCATE))
            return locations.getOrDefault(words[1], new String[0]);
        else if (complaints.add(words[2]))
            LOG.warn("Shuffle stays on Netty on executor {}: {}", words[1], words[2]);
        return new String[0];
    }
}
