package org.weft.spark;

import org.apache.spark.api.plugin.DriverPlugin;
import org.apache.spark.api.plugin.ExecutorPlugin;
import org.apache.spark.api.plugin.SparkPlugin;

/**
 * With {@code spark.plugins=org.weft.spark.WeftPlugin}, executors fetch shuffle blocks over Weft.
 */
public final class WeftPlugin implements SparkPlugin {
    @Override
    public DriverPlugin driverPlugin() {
        return new OnDriver();
    }

    @Override
    public ExecutorPlugin executorPlugin() {
        return new OnExecutor();
    }
}
