/* The web page as one file that holds the answers it would have asked a server for. */
#pragma once
#include "collector/query/questions/question.h"

bool offline_page_write(struct inquiry *inquiry, struct error *err);
