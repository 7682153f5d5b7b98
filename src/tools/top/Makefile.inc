if HAVE_NCURSES
bin_weft_SOURCES += src/tools/top/main.c src/tools/top/survey.c src/tools/top/survey.h
bin_weft_CPPFLAGS += $(NCURSES_CFLAGS)
bin_weft_LDADD += $(NCURSES_LIBS)
dist_man_MANS += docs/man/weft-top.1
endif
