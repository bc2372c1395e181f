use proptest::prelude::*;
use ptero_exir::{Builder, Constant, Error, Tensor, execute, text};

use crate::random::Random;
use crate::{graph, parse, seeded};

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn graphs_round_trip(seed: u64) {
        let mut random = Random::new(seed);
        let graph = random.graph();
        let printed = text::print_with_values(&graph, 12).unwrap();
        let mut resolve = |name: &str, _: &_| Ok(graph[graph.find(name).unwrap()].constant().unwrap().clone());
        let parsed = text::parse(&printed, &mut resolve).unwrap().remove(0);
        prop_assert_eq!(text::print_with_values(&parsed, 12).unwrap(), printed);
        let inputs = random.inputs(&graph);
        prop_assert_eq!(execute(&parsed, inputs.clone()).unwrap(), execute(&graph, inputs).unwrap());
    }

    #[test]
    fn floats_and_graph_names_round_trip(mut values: Vec<f32>, name: String) {
        values.extend([-0.0, f32::NEG_INFINITY, f32::MAX, 1e-45, f32::NAN]);
        let mut builder = Builder::new(&format!("{name}\"\\\n#"));
        let id = builder.constant("return", Constant::new(Tensor::from_f32([values.len()], values.clone()).unwrap())).unwrap();
        let before = builder.finish(&[id]).unwrap();
        let after = graph(&text::print_with_values(&before, u64::MAX).unwrap());
        prop_assert_eq!(after.name(), before.name());
        let read = after[id].constant().unwrap().load_real().unwrap();
        prop_assert!(read.iter().map(|x| x.to_bits()).eq(values.iter().map(|x| x.to_bits())));
    }

    #[test]
    fn mutated_text_parses_or_names_a_line(seed: u64) {
        const PIECES: [&str; 14] = ["0", "1", "-", "4294967296", "18446744073709551615", "[", "]", ",", "\"", "\\", "é", "\n", "", "NaN"];
        let mut random = Random::new(seed);
        let original = text::print_with_values(&random.graph(), 12).unwrap();
        let numbers: Vec<usize> = original.match_indices(char::is_numeric).map(|(at, _)| at).collect();
        for _ in 0..20 {
            let mut source = original.clone();
            let at = if random.below(2) == 0 { numbers[random.below(numbers.len())] } else { random.below(source.len()) };
            source.replace_range(at..=at, PIECES[random.below(PIECES.len())]);
            match parse(&source) {
                Ok(graphs) => prop_assert_eq!(graph(&graphs[0].to_string()).to_string(), graphs[0].to_string()),
                Err(Error::Parse { line, .. }) => prop_assert!((1..=source.lines().count()).contains(&line)),
                Err(other) => panic!("{other}"),
            }
        }
    }
}

#[test]
fn comments_byte_order_marks_and_carriage_returns_are_ignored() {
    let source =
        "\u{feff}# About g.\r\n\r\ngraph g { # here\r\n\tx=input:f32[]\r\n return x # done\r\n}";
    assert_eq!(
        graph(source).to_string(),
        "graph g {\n  x = input : f32[]\n  return x\n}\n"
    );
}

#[test]
fn errors_give_the_line_and_the_cause() {
    let long = format!("y = {}", "a".repeat(text::MAX_LINE_BYTES));
    for (line, expected) in [
        ("y = relu(z) : f32[2]", "`z` is not defined above"),
        ("y = swish(x) : f32[2]", "there is no operator `swish`"),
        (
            "y = relu(x) : f32[3]",
            "node `y`: relu(f32[2]): the stated shape differs from the inferred one",
        ),
        (
            "y = relu(x) : f64[2]",
            "expected a type such as `f32[2, 3]` at `f64[2]`",
        ),
        (
            "y = relu(x) : f32[2] !",
            "expected the end of the line at `!`",
        ),
        ("y = concat(x) : f32[2]", "expected `axis=` at `: f32[2]`"),
        (
            "y = constant values=[1] : f32[2]",
            "the data does not fit the type f32[2]",
        ),
        (
            "y = constant values=[256] : u8(1, 0)[1]",
            "expected a number of type u8",
        ),
        (
            "y = constant : f32[4294967296, 4294967296]",
            "more than 2^40 elements",
        ),
        ("x = input : f32[2]", "`x` cannot name a node"),
        ("}", "expected `name = ...` or `return` at `}`"),
        ("return x", "the text ends inside a graph"),
        (&long, "the line is longer than 1048576 bytes"),
    ] {
        let error = parse(&format!("graph g {{\n  x = input : f32[2]\n  {line}"))
            .unwrap_err()
            .to_string();
        assert!(
            error.starts_with("line 3: ") && error.contains(expected),
            "{error}"
        );
    }
    let huge = parse(&" ".repeat(text::MAX_TEXT_BYTES + 1)).unwrap_err();
    assert_eq!(
        huge.to_string(),
        "line 1: the text is longer than 67108864 bytes"
    );
}
