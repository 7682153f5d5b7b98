java_sources = \
	contrib/spark/org/weft/ucp/Endpoint.java \
	contrib/spark/org/weft/ucp/Listener.java \
	contrib/spark/org/weft/ucp/Memory.java \
	contrib/spark/org/weft/ucp/Message.java \
	contrib/spark/org/weft/ucp/Native.java \
	contrib/spark/org/weft/ucp/OpenFile.java \
	contrib/spark/org/weft/ucp/Prefetcher.java \
	contrib/spark/org/weft/ucp/Worker.java

spark_sources = \
	contrib/spark/org/weft/spark/BlockBuffer.java \
	contrib/spark/org/weft/spark/BlockFetcher.java \
	contrib/spark/org/weft/spark/BlockServer.java \
	contrib/spark/org/weft/spark/BufferPool.java \
	contrib/spark/org/weft/spark/Connection.java \
	contrib/spark/org/weft/spark/Fetch.java \
	contrib/spark/org/weft/spark/FileCache.java \
	contrib/spark/org/weft/spark/OnDriver.java \
	contrib/spark/org/weft/spark/OnExecutor.java \
	contrib/spark/org/weft/spark/Protocol.java \
	contrib/spark/org/weft/spark/ShuffleIndex.java \
	contrib/spark/org/weft/spark/Sink.java \
	contrib/spark/org/weft/spark/WeftClient.java \
	contrib/spark/org/weft/spark/WeftPlugin.java

binding_tests = contrib/spark/test/BindingTest.java contrib/spark/test/Checks.java
spark_tests = \
	contrib/spark/test/Benchmark.java \
	contrib/spark/test/Checks.java \
	contrib/spark/test/Cluster.java \
	contrib/spark/test/FetchTest.java \
	contrib/spark/test/Jobs.java

EXTRA_DIST += $(java_sources) $(spark_sources) $(binding_tests) $(spark_tests) \
	contrib/spark/.clang-format \
	contrib/spark/benchmark.sh \
	contrib/spark/test/carried.sh \
	contrib/spark/test/cluster.sh \
	contrib/spark/test/job.py \
	contrib/spark/test/spark.tap

jardir = $(datadir)/weft
jar_DATA =
check_DATA =
java_out = contrib/spark/classes

# Spark's jars name other jars that do not exist, and annotations that it does not ship.
java_lint = -Xlint:all,-path,-classfile $(filter -Werror,$(WARNING_FLAGS))

# Each jar's classes are compiled afresh, in a directory named after it.
classes = $(java_out)/$(basename $(@F))
compile_java = rm -rf $(classes) && '$(JAVA_HOME)/bin/javac' -J-XX:TieredStopAtLevel=1 \
	--release 17 -proc:none -g -d $(classes) $(filter %.java,$^)
make_jar = $(MKDIR_P) $(@D) && '$(JAVA_HOME)/bin/jar' --create --file $@ -C $(classes) .

if HAVE_JAVA
jar_DATA += share/weft/weft.jar
share/weft/weft.jar: $(java_sources) config.status
	$(AM_V_GEN)$(compile_java) $(java_lint) -h $(java_out)/headers && \
	printf 'modules=%s\nspark=%s\n' '$(moduledir)' '$(SPARK_VERSION)' \
	    >$(classes)/org/weft/build.properties && $(make_jar)

check_DATA += contrib/spark/binding-tests.jar
contrib/spark/binding-tests.jar: $(binding_tests) share/weft/weft.jar
	$(AM_V_GEN)$(compile_java) -cp share/weft/weft.jar && $(make_jar)

module_LTLIBRARIES += lib/weft/libweft-java.la
lib_weft_libweft_java_la_SOURCES = \
	contrib/spark/jni/file.c \
	contrib/spark/jni/jni_util.h \
	contrib/spark/jni/memory.c \
	contrib/spark/jni/worker.c
lib_weft_libweft_java_la_CPPFLAGS = $(AM_CPPFLAGS) -I$(java_out)/headers \
	-isystem $(JAVA_HOME)/include -isystem $(JAVA_HOME)/include/linux
# JNI fixes each function's first two parameters.
lib_weft_libweft_java_la_CFLAGS = $(AM_CFLAGS) -Wno-unused-parameter
# A run path of the old kind comes before LD_LIBRARY_PATH, which may lead to UCX. Its second entry
# is for the build tree, where the file is in .libs.
lib_weft_libweft_java_la_LDFLAGS = -module -avoid-version -Wl,-z,defs -Wl,lib/.libs/libucp.so \
	-Wl,--disable-new-dtags -Wl,-rpath,'$$ORIGIN/..:$$ORIGIN/../..'
EXTRA_lib_weft_libweft_java_la_DEPENDENCIES = lib/libucp.la
contrib/spark/jni/lib_weft_libweft_java_la-file.lo \
contrib/spark/jni/lib_weft_libweft_java_la-memory.lo \
contrib/spark/jni/lib_weft_libweft_java_la-worker.lo: share/weft/weft.jar
endif

if HAVE_SPARK
jar_DATA += share/weft/weft-spark.jar
share/weft/weft-spark.jar: $(spark_sources) share/weft/weft.jar
	$(AM_V_GEN)$(compile_java) $(java_lint) -cp 'share/weft/weft.jar:$(SPARK_HOME)/jars/*' && \
	$(make_jar) -C $(java_out)/weft .

check_DATA += contrib/spark/spark-tests.jar
contrib/spark/spark-tests.jar: $(spark_tests) share/weft/weft-spark.jar
	$(AM_V_GEN)$(compile_java) -cp 'share/weft/weft-spark.jar:$(SPARK_HOME)/jars/*' && $(make_jar)
endif

if !SANITIZED
TESTS += contrib/spark/test/spark.tap
endif
AM_TESTS_ENVIRONMENT += export JAVA_HOME='$(JAVA_HOME)' SPARK_HOME='$(SPARK_HOME)';

.PHONY: check-spark
check-spark: all $(check_DATA)
	$(AM_TESTS_ENVIRONMENT) TEST_SPARK=. $(srcdir)/contrib/spark/test/spark.tap

CLEANFILES += $(jar_DATA) $(check_DATA)
.PHONY: clean-java
clean-local: clean-java
clean-java:
	rm -rf $(java_out)
