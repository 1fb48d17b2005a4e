// The emulated machine's first process: runs the tests, reports their status and powers off.
#include <stdio.h>
#include <sys/mount.h>
#include <sys/reboot.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

int main(void) {
  int status = -1;
  mount("proc", "/proc", "proc", 0, NULL);
  if (fork() == 0) {
    execl("/tests", "/tests", "--gtest_color=no", "--gtest_print_time=0",
          "--gtest_filter=*/avx512:SameBitsTest.*:ProbeTest.*", NULL);
    _exit(127);
  }
  wait(&status);
  printf("tests ended with status %d\n", status);
  fflush(stdout);
  tcdrain(STDOUT_FILENO);
  return reboot(RB_POWER_OFF);
}
