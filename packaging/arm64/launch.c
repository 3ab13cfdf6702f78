/* What binfmt_misc runs, as: launch PROGRAM ARGV0 ARGUMENT...
 *
 * It only names the processor, a Raspberry Pi 4's. QEMU_CPU would not reach children that get a clean environment, and
 * on qemu's default processor, which has SVE and SME, LiteRT gives wrong answers for int8.
 */
#include <stdio.h>
#include <unistd.h>

int main(int count, char **given) {
    char *command[count + 5];
    int at = 0;
    command[at++] = "/qemu";
    command[at++] = "-cpu";
    command[at++] = "cortex-a72";
    command[at++] = "-0";
    command[at++] = given[2];
    command[at++] = given[1];
    for (int next = 3; next <= count; next++) command[at++] = given[next];
    execv(command[0], command);
    perror(command[0]);
    return 127;
}
