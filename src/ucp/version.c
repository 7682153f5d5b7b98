/* The interface release that clients see. They choose code paths by it, so it is UCX's number. */
#include "ucp/api/ucp.h"

#define TEXT(number) #number
#define VERSION_TEXT(major, minor) TEXT(major) "." TEXT(minor) ".0"

void ucp_get_version(unsigned *major, unsigned *minor, unsigned *release)
{
    *major = UCP_API_MAJOR;
    *minor = UCP_API_MINOR;
    *release = 0;
}

const char *ucp_get_version_string(void)
{
    return VERSION_TEXT(UCP_API_MAJOR, UCP_API_MINOR);
}
