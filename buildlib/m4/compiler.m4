# Sets WARNING_FLAGS and SANITIZER_FLAGS, which serve C and C++ alike.
AC_DEFUN([WEFT_COMPILER], [
AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat compiler warnings as errors])])
WARNING_FLAGS="-Wall -Wextra"
AS_IF([test "x$enable_werror" = xyes], [WARNING_FLAGS="$WARNING_FLAGS -Werror"])
AC_SUBST([WARNING_FLAGS])

AC_ARG_ENABLE([sanitizer],
              [AS_HELP_STRING([--enable-sanitizer=LIST], [build with address,undefined or thread])],
              [], [enable_sanitizer=no])
AS_IF([test "x$enable_sanitizer" = xyes], [enable_sanitizer=address,undefined])
AS_IF([test "x$enable_sanitizer" != xno], [
    SANITIZER_FLAGS="-fsanitize=$enable_sanitizer -fno-sanitize-recover=all -fno-omit-frame-pointer"
    AC_MSG_CHECKING([whether $CC accepts -fsanitize=$enable_sanitizer])
    weft_saved_cflags=$CFLAGS
    CFLAGS="$CFLAGS $SANITIZER_FLAGS"
    AC_LINK_IFELSE([AC_LANG_PROGRAM()], [AC_MSG_RESULT([yes])],
                   [AC_MSG_ERROR([no: use --enable-sanitizer=address,undefined or =thread])])
    CFLAGS=$weft_saved_cflags
    WEFT_SUMMARY([sanitizers], [$enable_sanitizer])])
AC_SUBST([SANITIZER_FLAGS])
AM_CONDITIONAL([SANITIZED], [test "x$enable_sanitizer" != xno])
])
