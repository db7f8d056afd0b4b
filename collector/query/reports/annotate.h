#pragma once
#include "collector/query/reports/context.h"

report_handler handle_annotate;
