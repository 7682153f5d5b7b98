# The public headers. Each is installed under its path below src.
ucp_apidir = $(includedir)/ucp/api
ucp_api_HEADERS = \
	src/ucp/api/ucp_version.h

ucs_typedir = $(includedir)/ucs/type
ucs_type_HEADERS = src/ucs/type/status.h
