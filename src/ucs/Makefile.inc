noinst_LTLIBRARIES += libweft_ucs.la
libweft_ucs_la_SOURCES = \
	src/ucs/status.c
