AC_PREREQ([2.69])
AC_INIT([weft], [0.1.0])
AC_CONFIG_SRCDIR([src/tools/weft.c])
AC_CONFIG_AUX_DIR([buildlib/aux])
AC_CONFIG_MACRO_DIRS([buildlib/aux buildlib/m4])
AC_CONFIG_HEADERS([config.h])
AC_REQUIRE_AUX_FILE([tap-driver.sh])

dnl Outside the loader's search path, so that a system's UCX is never shadowed by accident.
AC_PREFIX_DEFAULT([/opt/weft])

AM_INIT_AUTOMAKE([1.16 foreign subdir-objects tar-ustar -Wall -Wno-portability])
AM_SILENT_RULES([yes])

AC_PROG_CC
AC_PROG_CXX
AC_PROG_LN_S
AM_PROG_AR
LT_INIT([disable-static pic-only])
PKG_PROG_PKG_CONFIG

WEFT_COMPILER

dnl Optional components, one macro each from buildlib/m4.
WEFT_VALGRIND
WEFT_JANSSON
WEFT_SIM
WEFT_FUSE
WEFT_NCURSES
WEFT_IB
WEFT_SPARK
WEFT_GTEST

AC_CONFIG_FILES([Makefile weft.pc:buildlib/weft.pc.in ucx.pc:buildlib/ucx.pc.in])
AC_OUTPUT
WEFT_PRINT_SUMMARY
