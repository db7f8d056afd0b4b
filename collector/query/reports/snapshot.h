/* The report that takes a snapshot, which other reports can then read from. */
#pragma once
#include "collector/query/reports/context.h"

report_handler handle_snapshot;
