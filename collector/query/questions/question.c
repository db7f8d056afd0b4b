#include "collector/query/questions/question.h"

static const struct question *const questions[] = {
    &top_question,      &stacks_question,  &binaries_question, &missing_question,
    &outliers_question, &callers_question, &callees_question,  &lines_question,
    &timeline_question, &diff_question,    &flame_question,    &export_question,
    &status_question,   &pending_question, &choices_question,  &examples_question,
    &sql_question,
};

const struct question *question_find(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(questions); i++)
        if (strcmp(questions[i]->name, name) == 0)
            return questions[i];
    return NULL;
}

const struct option_spec *question_find_option(const struct question *question, const char *name)
{
    for (size_t i = 0; i < QUESTION_OPTION_GROUPS; i++)
        for (const struct option_spec *spec = question->options[i]; spec && spec->name; spec++)
            if (strcmp(spec->name, name) == 0)
                return spec;
    return NULL;
}

bool question_answer(const struct question *question, struct inquiry *inquiry, struct error *err)
{
    memory_prefer_huge_pages();
    inquiry->summary = json_pack("{s[]}", "notes");
    inquiry->content_type = "application/json";
    return question->answer(inquiry, err);
}

void inquiry_deinit(struct inquiry *inquiry)
{
    json_decref(inquiry->summary);
    source_destroy(inquiry->source);
}
