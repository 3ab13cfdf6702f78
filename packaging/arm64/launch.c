/* What binfmt_misc runs, as: launch PROGRAM ARGV0 ARGUMENT...
 *
 * It only tells qemu which processor to be, since QEMU_CPU would not reach children that get a clean environment. That
 * is a Raspberry Pi 4's, unless the root has a file /qemu-cpu that names another. qemu's own default has SME, whose
 * integer products qemu 7.2 gets wrong.
 */
#include <stdio.h>
#include <unistd.h>

int main(int count, char **given) {
    char cpu[100] = "cortex-a72";
    FILE *choice = fopen("/qemu-cpu", "re");
    if (choice && fscanf(choice, "%99s", cpu) != 1) return 127;

    char *command[count + 5];
    int at = 0;
    command[at++] = "/qemu";
    command[at++] = "-cpu";
    command[at++] = cpu;
    command[at++] = "-0";
    command[at++] = given[2];
    command[at++] = given[1];
    /* With the NULL that ends them. */
    for (int next = 3; next <= count; next++) command[at++] = given[next];
    execv(command[0], command);
    perror(command[0]);
    return 127;
}
