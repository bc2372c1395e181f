//! No template may loop, recurse or allocate without bound, and real use stays within the limits.

use ptero_tokenizer::{ChatOptions, Message};

use crate::support::{assert_fails, builtin, render};

const TOO_MUCH: &str = "more data than the limit";

#[test]
fn one_operation_cannot_outgrow_the_budget() {
    for expression in [
        "'x' * 99999999",
        "99999999 * 'x' ~ ''",
        "[1] * 10 ** 15 ~ ''",
        "[] * 10 ** 15",
        "range(10 ** 15)",
        "big | replace('x', big)",
        "big.replace('', big)",
        "big | join(big)",
        "big.join(big)",
        "[big] | map('replace', 'x', big) | list",
        "big | select('in', big) | list",
        "(big * 30) | list",
        "(big * 30).split('x')",
        "'a\\nb' | indent(10 ** 12)",
        "'a\\nb' | indent(width=10 ** 12)",
        "[[1]] | tojson(indent=10 ** 12)",
        "([1] * 9999) | tojson(separators=(big, big))",
        "('{0}' * 9999).format(big)",
        "big.strip(big)",
        "[big] * 9999 == [big] * 9999",
    ] {
        assert_fails(
            render(
                &format!("{{% set big = 'x' * 99999 %}}{{{{ {expression} }}}}"),
                &[],
            ),
            TOO_MUCH,
        );
    }
    assert_fails(
        render("{{ '%999999999d' | format(1) }}", &[]),
        "limit of 999",
    );
    assert_fails(
        render("{{ [1] | batch(10 ** 12, 0) }}", &[]),
        "batch is unknown",
    );
}

#[test]
fn a_value_cannot_keep_growing() {
    let nested = "nested over the limit";
    for (start, step, expected) in [
        ("'x'", "{% set ns.x = ns.x + ns.x %}", TOO_MUCH),
        ("'x'", "{% set ns.x = ns.x ~ ns.x %}", TOO_MUCH),
        ("'x'", "{% set ns.x = [ns.x, ns.x] | join %}", TOO_MUCH),
        ("'\"'", "{% set ns.x = ns.x | tojson %}", TOO_MUCH),
        (
            "'x'",
            "{% set twice %}{{ ns.x }}{{ ns.x }}{% endset %}{% set ns.x = twice %}",
            TOO_MUCH,
        ),
        ("[1]", "{% set ns.x = ns.x + ns.x %}", TOO_MUCH),
        ("[1]", "{% set ns.x = [ns.x, ns.x] %}", TOO_MUCH),
        ("[1]", "{% set ns.x = [ns.x] %}", nested),
        ("1", "{% set ns.x = dict(a=ns.x) %}", nested),
        ("1", "{% set ns.x = ns %}", "namespace inside a namespace"),
        ("1", &"text ".repeat(9999), TOO_MUCH),
    ] {
        let source = format!(
            "{{% set ns = namespace(x={start}) %}}{{% for _ in range(999) %}}{step}{{% endfor %}}"
        );
        assert_fails(render(&source, &[]), expected);
    }
}

/// If this fails, minijinja has gained a bound of its own, which may replace the budget.
#[test]
fn fuel_and_a_cap_on_the_output_would_not_bound_memory() {
    let source = "{% set ns = namespace(x='x') %}\
        {% for _ in range(25) %}{% set ns.x = ns.x + ns.x %}{% endfor %}{{ ns.x is string }}";
    let mut plain = minijinja::Environment::new();
    plain.set_fuel(Some(500));
    assert_eq!(plain.render_str(source, ()).unwrap().len(), "true".len());
    assert_fails(render(source, &[]), TOO_MUCH);
}

#[test]
fn loops_and_recursion_end() {
    let loops = "{% set n = range(9999) %}{% for a in n %}{% for b in n %}{% endfor %}{% endfor %}";
    assert_fails(render(loops, &[]), "out of fuel");
    assert_fails(
        render("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", &[]),
        "recursion limit",
    );
    assert_fails(
        render(
            "{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}",
            &[],
        ),
        "recursive loop",
    );
}

#[test]
fn what_would_crash_the_engine_is_refused() {
    let in_loop = |body| render(&format!("{{% for a in [1] %}}{body}{{% endfor %}}"), &[]);
    assert_fails(in_loop("{% with %}{% break %}{% endwith %}"), "`break`");
    assert_fails(
        in_loop("{% set b %}{% continue %}{% endset %}"),
        "`continue`",
    );
    assert_fails(in_loop("{{ loop.cycle() }}"), "`cycle`");
    assert_fails(in_loop("{{ range(*[1]) }}"), "a call with `*`");
}

#[test]
fn nesting_is_accepted_up_to_the_limit_and_no_further() {
    type Nest = fn(usize) -> String;
    let shapes: [(Nest, usize); 6] = [
        (
            |n| format!("{{{{ {}1{} }}}}", "(".repeat(n), ")".repeat(n)),
            32,
        ),
        (|n| format!("{{{{ 1{} }}}}", " * 1".repeat(n)), 199),
        (|n| format!("{{{{ {}1 }}}}", "- - ".repeat(n)), 199),
        (|n| format!("{{{{ 1{} }}}}", " | abs".repeat(n)), 199),
        (
            |n| format!("{}1{}", "{% if 1 %}".repeat(n), "{% endif %}".repeat(n)),
            100,
        ),
        (
            |n| format!("{{% if 1 %}}1{}{{% endif %}}", "{% elif 0 %}".repeat(n)),
            99,
        ),
    ];
    for (shape, most) in shapes {
        assert_eq!(render(&shape(most), &[]).unwrap(), "1");
        assert_fails(render(&shape(most + 1), &[]), "over the limit");
    }
    assert_fails(
        render(&" ".repeat(300_000), &[]),
        "over the limit of 262144",
    );
}

#[test]
fn long_conversations_are_within_the_limits() {
    let turn = [
        Message::user("word ".repeat(200)),
        Message::assistant("word ".repeat(200)),
    ];
    let many: Vec<_> = turn.iter().cycle().take(2000).cloned().collect();
    let large = [Message::user("word ".repeat(2_000_000))];
    for name in ["llama3", "qwen3", "smollm2_135m"] {
        for messages in [&many[..], &large] {
            assert!(
                builtin(name)
                    .render(messages, &ChatOptions::default())
                    .unwrap()
                    .len()
                    > 2_000_000
            );
        }
    }
}
