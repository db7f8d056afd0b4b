# shellcheck shell=bash
# Completes farstack's programs from their own --help. Other words are completed as file names.

_farstack_commands() {
    sed -n '/^Commands:$/,/^$/s/^  \([a-z-]*\) .*/\1/p' <<<"$1"
}

_farstack() {
    local typed=${COMP_WORDS[COMP_CWORD]} command=("${1/#\~/$HOME}") help word choices
    help=$("${command[@]}" --help 2>/dev/null)
    COMPREPLY=()
    for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
        [[ $word != -- ]] || return 0
        if _farstack_commands "$help" | grep -qxF -- "$word"; then
            command+=("$word")
            help=$("${command[@]}" --help 2>/dev/null)
        fi
    done
    if [[ $typed == -* ]]; then
        choices=$(sed -En 's/^  (-., |    )(--[a-z-]+).*/\2/p' <<<"$help")
    else
        choices=$(_farstack_commands "$help")
    fi
    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$typed")
}

complete -o default -F _farstack farstack farstack-agent farstack-collector
