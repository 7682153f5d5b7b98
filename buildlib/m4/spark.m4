# The Java binding needs a JDK, and the Spark plugin the jars of the Spark that it will run in.
AC_DEFUN([WEFT_SPARK], [
AC_ARG_VAR([JAVA_HOME], [the JDK for the Java binding; by default, that of javac])
AC_ARG_VAR([SPARK_HOME], [the Spark 4 to build the plugin for])

dnl A JVM cannot load a sanitized library.
AS_IF([test "x$enable_sanitizer" != xno], [: "${with_java=no}"])
WEFT_COMPONENT([java], [Java binding], [default-jdk-headless, 17 or later], [
    AC_PATH_PROG([weft_javac], [javac])
    AS_IF([test -z "$JAVA_HOME" && test -n "$weft_javac"],
          [JAVA_HOME=$(dirname "$(dirname "$(realpath "$weft_javac")")")])
    test -f "$JAVA_HOME/include/jni.h" &&
        "$JAVA_HOME/bin/javac" --release 17 --version >&AS_MESSAGE_LOG_FD 2>&1 || found=no])

WEFT_COMPONENT([spark], [Spark plugin], [a JDK and Spark 4, and set SPARK_HOME], [
    SPARK_VERSION=$(ls "$SPARK_HOME/jars" 2>/dev/null |
                    sed -n 's/^spark-core_.*-\(4\..*\)\.jar$/\1/p')
    test $have_java = yes && test -n "$SPARK_VERSION" || found=no])
AC_SUBST([SPARK_VERSION])
])
