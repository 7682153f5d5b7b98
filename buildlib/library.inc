# The one shared library, made of the three layers.
weft_layers = libweft_ucp.la libweft_uct.la libweft_ucs.la

lib_LTLIBRARIES = lib/libucp.la
lib_libucp_la_SOURCES =
lib_libucp_la_LIBADD = $(weft_layers)
EXTRA_lib_libucp_la_DEPENDENCIES = buildlib/libucp.map
# nodelete: MPI unloads the plug-ins that brought us in while our exit handlers are still registered.
lib_libucp_la_LDFLAGS = -version-info 0:0:0 -Wl,--version-script=$(srcdir)/buildlib/libucp.map \
	-Wl,-Bsymbolic-functions -Wl,-z,nodelete -Wl,-z,defs
EXTRA_DIST += buildlib/libucp.map

# UCX is four libraries, and its clients' builds ask for each by name.
link_names = libucs.so libucm.so libuct.so

# libtool builds into .libs. These links give the build tree the layout of an installed one, so that
# bin/weft and the library find their parts in one way.
all-local: $(lib_LTLIBRARIES) $(module_LTLIBRARIES)
	@for name in libucp.so.0 libucp.so $(link_names); do \
	    test -h lib/$$name || $(LN_S) .libs/libucp.so.0 lib/$$name; \
	done
	@for module in $(module_LTLIBRARIES:.la=.so); do \
	    test -h $$module || $(LN_S) .libs/$${module##*/} $$module; \
	done
CLEANFILES += lib/*.so lib/*.so.0 lib/weft/*.so

install-exec-hook:
	cd '$(DESTDIR)$(libdir)' && for name in $(link_names); do $(LN_S) -f libucp.so.0 $$name; done

uninstall-hook:
	cd '$(DESTDIR)$(libdir)' && rm -f $(link_names)
