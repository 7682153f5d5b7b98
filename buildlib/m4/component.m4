# WEFT_SUMMARY(WHAT, STATE): adds a line to the summary that ends configure.
AC_DEFUN([WEFT_SUMMARY], [
weft_summary="$weft_summary$(printf '\n  %-30s %s' "$1" "$2")"
])

AC_DEFUN([WEFT_PRINT_SUMMARY], [
printf '\nWeft %s, to be installed in %s%s\n\n' "$PACKAGE_VERSION" "$prefix" "$weft_summary"
])

# WEFT_COMPONENT(NAME, WHAT, DEBIAN-PACKAGES, CHECKS)
# A part that is built when what it needs is present. CHECKS set found=no when something is missing.
# Gives --with-NAME and --without-NAME, the shell variable have_NAME (yes or no), HAVE_NAME in upper
# case as an automake conditional and a C macro, and a line in the summary.
AC_DEFUN([WEFT_COMPONENT], [
AC_ARG_WITH([$1], [AS_HELP_STRING([--without-$1], [leave out $2])])
AS_IF([test "x$with_$1" = xno],
      [found=no weft_state="off (--without-$1)"],
      [found=yes weft_state="off (install $3)"
       $4])
have_$1=$found
AS_IF([test $found = yes],
      [weft_state=on
       AC_DEFINE(m4_toupper([HAVE_$1]), [1], [Built with $2.])],
      [test "x$with_$1" = xyes],
      [AC_MSG_ERROR([--with-$1 needs $3])])
AM_CONDITIONAL(m4_toupper([HAVE_$1]), [test $found = yes])
WEFT_SUMMARY([$2], [$weft_state])
])
