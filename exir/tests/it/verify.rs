use ptero_exir::{Error, verify};

use crate::parse;

#[test]
fn all_problems_are_gathered() {
    let graphs = parse(
        "
        graph a {
            x = input : f32[2, 6]
            shared = constant values=[1, NaN] : f32[2]
            data = constant values=[1] : f32[1]
            shape = constant : f32[1]
            blocks = constant : lpbq4[2, 6]
            no_blocks = constant : lpbq0[2, 6]
            bits = constant : int3[2, 6]
            empty = constant : int8[0, 6]
            y = linear(x, x) : f32[2, 2]
            return y, y, x, data
        }
        graph a {
            shared = constant values=[1, NaN] : f32[2]
            data = constant values=[2] : f32[1]
            shape = constant : f32[2]
            return
        }",
    );
    let error = verify(&graphs.unwrap()).unwrap_err();
    assert!(error.to_string().ends_with("\n  and 2 more"), "{error}");
    let Error::Invalid { problems } = error else {
        panic!("{error}")
    };
    assert_eq!(
        problems.iter().map(ToString::to_string).collect::<Vec<_>>(),
        [
            "`a`, node `y`: it is an output more than once",
            "`a`, node `x`: an output must be computed; copy this value with a reshape",
            "`a`, node `data`: an output must be computed; copy this value with a reshape",
            "`a`, node `blocks`: the block size does not divide the weight's columns",
            "`a`, node `no_blocks`: the block size does not divide the weight's columns",
            "`a`, node `bits`: a weight has 4, 8 or 16 bits",
            "`a`, node `empty`: a quantized weight needs rows and columns",
            "`a`, node `y`: the weight is not a constant; fold it, or use a matmul",
            "`a`: each method needs a name of its own",
            "`a`: there is no output",
            "`a`, node `data`: `a` has a different constant of this name",
            "`a`, node `shape`: `a` has a different constant of this name",
        ]
    );
}

#[test]
fn shapes_that_an_operator_cannot_take_are_refused_with_the_reason() {
    for (call, reason) in [
        ("reduce_sum(x) axes=[]", "rising order"),
        ("reduce_sum(x) axes=[2, 1]", "rising order"),
        ("reduce_max(x) axes=[4]", "rising order"),
        ("reduce_mean(x) axes=[0]", "empty axis"),
        ("pad_zero(x) widths=[[1, 1]]", "a pair of widths"),
        (
            "pad_edge(x) widths=[[1, 0], [0, 0], [0, 0], [0, 0]]",
            "no edge",
        ),
        (
            "pad_reflect(x) widths=[[0, 0], [0, 2], [0, 0], [0, 0]]",
            "reflection",
        ),
        ("layer_norm(x, six, four) epsilon=1", "as long as"),
        (
            "conv2d(x, by_four) stride=[1, 1] padding=[0, 0]",
            "equal groups",
        ),
        (
            "conv2d(x, by_two) stride=[1, 1] padding=[0, 0]",
            "equal groups",
        ),
    ] {
        let source = format!(
            "graph g {{
                x = input : f32[0, 2, 2, 6]
                six = constant : f32[6]
                four = constant : f32[4]
                by_four = constant : f32[6, 1, 1, 4]
                by_two = constant : f32[4, 1, 1, 2]
                y = {call} : f32[1]"
        );
        let error = parse(&source).unwrap_err().to_string();
        assert!(error.contains(reason), "{call}: {error}");
    }
}
