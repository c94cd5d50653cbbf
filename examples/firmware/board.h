void board_write(const char *text);
