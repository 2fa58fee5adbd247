/* Prints the version that is chosen when Linux grants AMX's registers, and when it refuses them. */
#include <stdio.h>

#include "host.h"

static long answer, questions;

long asked(long number, ...) { return questions += number == 158, answer; }

static void choose(int32_t count) {
    tw_version versions[] = {{.name = "baseline"}, {.name = "vectors"}, {.name = "tiles", .uses_tiles = 1}};
    tw_host host = {.versions = versions, .version_count = count};
    const char *name = tw_host_version(&host);
    printf("%s after %ld, ", name, questions);
    printf("status %d\n", (int)tw_host_choose(&host, versions[count - 1].name));
    questions = 0;
}

int main(void) {
    choose(2);
    choose(3);
    answer = -1;
    choose(3);
    return 0;
}
