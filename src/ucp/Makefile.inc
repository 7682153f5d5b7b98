noinst_LTLIBRARIES += libweft_ucp.la
libweft_ucp_la_SOURCES = \
	src/ucp/version.c
