// An agent that says its version and is of no further use. With MUTE it keeps running, and without it crashes.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char mark[] = "@(#)muster-agent " VERSION;

int main(int count, char **arguments) {
    if (count > 1 && strcmp(arguments[1], "--version") == 0) {
        const char *volatile whole = mark;
        puts(whole + strlen("@(#)"));
        return 0;
    }
#ifdef MUTE
    sleep(600);
#endif
    abort();
}
