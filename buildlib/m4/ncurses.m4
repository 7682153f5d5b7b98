AC_DEFUN([WEFT_NCURSES], [
WEFT_COMPONENT([ncurses], [weft top], [libncurses-dev],
               [PKG_CHECK_MODULES([NCURSES], [ncurses], [], [found=no])])
])
