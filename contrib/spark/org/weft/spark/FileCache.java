package org.weft.spark;

import java.io.IOException;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Executor;
import org.weft.ucp.OpenFile;

/**
 * Every reducer wants a block of each map's file, so files stay open for a moment. All are closed
 * together, which gives back the disk space of those that Spark has deleted.
 */
final class FileCache {
    /** Later ones are not kept: reducers go round the files, so any eviction would hit the next. */
    static final int FILES_MAX = 256;

    private final Executor later;
    private final Map<Path, OpenFile> files = new HashMap<>();

    /** {@code later} runs a task after the time for which files may stay open. */
    FileCache(Executor later) {
        this.later = later;
    }

    /** The caller closes it. */
    OpenFile open(Path path) throws IOException {
        OpenFile kept = find(path);
        if (kept != null) {
            if (kept.isCurrent())
                return kept;
            kept.close();
        }
        return keep(path, new OpenFile(path));
    }

    private synchronized OpenFile find(Path path) throws IOException {
        OpenFile file = files.get(path);
        return file == null ? null : file.retain();
    }

    private synchronized OpenFile keep(Path path, OpenFile file) throws IOException {
        if (files.isEmpty())
            later.execute(() -> takeAll().forEach(OpenFile::close));
        if (files.size() < FILES_MAX && files.putIfAbsent(path, file) == null)
            file.retain();
        return file;
    }

    private synchronized List<OpenFile> takeAll() {
        List<OpenFile> all = List.copyOf(files.values());
        files.clear();
        return all;
    }
}
