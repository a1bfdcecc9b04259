// The first process under Bochs. It runs /program on /input, and prints its status and output on
// the parallel port, which is a file outside.
#include <fcntl.h>
#include <stdio.h>
#include <sys/io.h>
#include <sys/wait.h>
#include <unistd.h>

enum { kData = 0x378, kControl = 0x37a, kShutdown = 0x8900 };

static void Print(int byte) { outb(byte, kData), outb(0x0d, kControl), outb(0x0c, kControl); }

int main(int argc, char** argv) {
  if (fork() == 0) {
    dup2(open("/input", O_RDONLY), 0);
    dup2(creat("/output", 0600), 1);
    return execv("/program", argv);
  }
  int status;
  wait(&status);
  ioperm(kData, 3, 1), ioperm(kShutdown, 1, 1);
  FILE* const output = fopen("/output", "r");
  Print(status & 127 ? 128 + (status & 127) : WEXITSTATUS(status));
  for (int byte; (byte = getc(output)) != EOF;) Print(byte);
  outsb(kShutdown, "Shutdown", 8);
}
