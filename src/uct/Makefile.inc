noinst_LTLIBRARIES += libweft_uct.la
libweft_uct_la_SOURCES =
