/* Turns what a recording says about itself into the terms of a plan. */
#pragma once
#include "agent/import/header.h"
#include "agent/model/plan.h"

/* Fills in the recorded machine's details, and its name unless there is one. */
void describe_host(const struct header *header, struct plan *plan);

/* False for the dummy event, and for the members of a group that only its leader samples. */
bool describe_takes_samples(const struct perf_event_attr *attr);
/* The caller owns the result's name. */
struct plan_event describe_event(const struct header *header, size_t index);
