/* What the subcommands of weft share. */
#ifndef WEFT_TOOLS_H
#define WEFT_TOOLS_H

/* Subcommands. argv[0] is "weft NAME", which argp and error(3) print. */
int weft_info_main(int argc, char **argv);
int weft_perf_main(int argc, char **argv);
int weft_run_main(int argc, char **argv);
int weft_sim_main(int argc, char **argv);
int weft_top_main(int argc, char **argv);
int weft_vfs_main(int argc, char **argv);

/* The helpers below print the cause and exit when they fail. */

/* The absolute path, to be freed, of this executable. */
char *weft_executable_path(void);

/* The absolute path, to be freed, of a file such as "libucp.so.0" or "weft/MODULE.so" in the
 * library directory that belongs to this executable, wherever the tree was built or moved. */
char *weft_library_path(const char *name);

/* Puts such a file first in LD_PRELOAD, unless it is there already. */
void weft_preload(const char *name);

/* Becomes the command. Exits as a shell would, with 126 or 127, if it cannot be run. */
_Noreturn void weft_exec(char **command);

#endif
