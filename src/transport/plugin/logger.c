/* Net plugins log through a variadic function, which stable Rust cannot define. */

#include <stdarg.h>
#include <stdio.h>

/* Set once, before any plugin is given the logger. */
void (*oxccl_plugin_log_sink)(int level, const char *text);

void oxccl_plugin_log(int level, unsigned long subsystems, const char *file, int line,
                      const char *format, ...) {
  (void)subsystems, (void)file, (void)line;
  char text[2048];
  va_list arguments;
  va_start(arguments, format);
  if (vsnprintf(text, sizeof text, format, arguments) >= 0) oxccl_plugin_log_sink(level, text);
  va_end(arguments);
}
