use std::collections::HashMap;
use std::path::Path;

use proptest::prelude::*;
use ptero_exir::{
    DelegateMethod, Error, Graph, NodeId, Partitioned, Partitioner, Preprocess, Preprocessed,
    Support, Tensor, emit, execute, lower, partition, text,
};
use ptero_program_schema::{CompileSpec, Instruction, Program, ProgramBuilder, Storage};

use crate::random::Random;
use crate::{graph, parse, seeded};

/// Its blob is the graphs' text, and it wants their outputs in reverse.
struct TextBackend {
    id: &'static str,
    refuses: &'static [&'static str],
}

const NPU: TextBackend = TextBackend {
    id: "Npu",
    refuses: &["gather", "softmax", "transpose"],
};
const CPU: TextBackend = TextBackend {
    id: "Cpu",
    refuses: &[],
};

impl Partitioner for TextBackend {
    fn backend_id(&self) -> &str {
        self.id
    }

    fn supports(&self, graph: &Graph, node: NodeId) -> Result<Support, Error> {
        assert!(!graph[node].inputs.is_empty());
        Ok(if self.refuses.contains(&graph[node].op.name()) {
            Support::No("no kernel".into())
        } else {
            Support::Yes
        })
    }
}

impl Preprocess for TextBackend {
    fn preprocess(&self, graphs: &[Graph], work_dir: &Path) -> Result<Preprocessed, Error> {
        assert!(work_dir.is_dir());
        ptero_exir::verify(graphs)?;
        let call = |graph: &Graph| {
            let spec = CompileSpec {
                key: "method".into(),
                value: graph.name().into(),
            };
            DelegateMethod::new(vec![spec], (0..graph.outputs().len()).rev().collect())
        };
        let blob: String = graphs.iter().map(Graph::to_string).collect();
        Ok(Preprocessed::new(
            self.id,
            blob.into(),
            graphs.iter().map(call).collect(),
        ))
    }
}

fn compile(partitioned: &Partitioned) -> Vec<Preprocessed> {
    let shards = partitioned.shards().iter();
    shards
        .map(|shard| {
            [NPU, CPU][shard.partitioner]
                .preprocess(&shard.graphs, Path::new("."))
                .unwrap()
        })
        .collect()
}

fn read_back(builder: &ProgramBuilder) -> Program {
    Program::from_bytes(builder.to_vec().unwrap()).unwrap()
}

/// Runs a method from the file. A value is lost once an output is placed over it in the arena.
fn run(program: &Program, source: &Graph, inputs: Vec<Tensor>) -> Vec<Tensor> {
    let plan = program.method(source.name()).unwrap();
    let span = |value: usize| {
        let tensor = plan.tensor(value).unwrap();
        match tensor.storage {
            Storage::Planned(place) => place.offset..place.offset + tensor.byte_len(),
            _ => 0..0,
        }
    };
    let overlap = |a, b| span(a).start.max(span(b).start) < span(a).end.min(span(b).end);
    let mut values: HashMap<usize, Tensor> = plan.inputs.iter().copied().zip(inputs).collect();
    for instruction in &plan.instructions {
        let Instruction::DelegateCall { delegate, args } = instruction else {
            panic!("{instruction:?}")
        };
        let blob = program.data(plan.delegates[*delegate].blob);
        let mut resolve = |name: &str, _: &_| {
            Ok(source[source.find(name).unwrap()]
                .constant()
                .unwrap()
                .clone())
        };
        let part = text::parse(str::from_utf8(&blob).unwrap(), &mut resolve)
            .unwrap()
            .remove(0);
        let (inputs, outputs) = args.split_at(part.inputs().len());
        values.retain(|&value, _| !outputs.iter().any(|&output| overlap(value, output)));
        let results = execute(
            &part,
            inputs.iter().map(|input| values[input].clone()).collect(),
        )
        .unwrap();
        for (&output, result) in outputs.iter().zip(results.into_iter().rev()) {
            assert_eq!(
                plan.tensor(output).unwrap().byte_len(),
                result.ty().byte_size()
            );
            values.retain(|&value, _| !overlap(value, output));
            values.insert(output, result);
        }
    }
    plan.outputs
        .iter()
        .map(|output| values[output].clone())
        .collect()
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_lowered_program_keeps_the_results(seed: u64) {
        let mut random = Random::new(seed);
        let graph = random.graph();
        let cuts: Vec<&str> = graph.nodes().filter(|_| random.below(3) == 0).map(|(_, node)| node.name.as_str()).collect();
        let partitioned = partition(std::slice::from_ref(&graph), &[&NPU, &CPU], &cuts).unwrap();
        let program = read_back(&emit(&partitioned, compile(&partitioned)).unwrap());
        let inputs = random.inputs(&graph);
        prop_assert_eq!(run(&program, &graph, inputs.clone()), execute(&graph, inputs).unwrap());
    }
}

fn methods() -> Vec<Graph> {
    let method = |(name, rows)| {
        graph(&format!(
            "graph {name} {{
            ids = input : i32[{rows}]
            unused = input : f32[1]
            table = constant values=[1, 2, 3, 4] : u8(1, 0)[2, 2]
            bias = constant values=[1, 2] : u8(1, 0)[2]
            rows = gather(table, ids) : u8(1, 0)[{rows}, 2]
            first = add(rows, bias) : u16(1, 0)[{rows}, 2]
            second = mul(first, bias) : u16(1, 0)[{rows}, 2]
            return second, first
        }}"
        ))
    };
    [("prefill", 4), ("decode", 1)].map(method).to_vec()
}

#[test]
fn a_cut_ends_a_partition_and_constants_follow_their_readers() {
    let partitioned = partition(&methods(), &[&NPU, &CPU], &["first", "second"]).unwrap();
    let shards = partitioned.shards();
    assert!(
        shards
            .iter()
            .map(|shard| &shard.backend_id)
            .eq(["Cpu", "Npu", "Npu"])
    );
    assert!(shards[1].graphs[0].find("bias").is_some());
    assert_eq!(
        shards[2].graphs[1].to_string(),
        "graph decode {
  bias = constant : u8(1e0, 0)[2]
  first = input : u16(1e0, 0)[1, 2]
  second = mul(first, bias) : u16(1e0, 0)[1, 2]
  return second
}
"
    );
}

#[test]
fn methods_share_blobs_and_only_inner_values_are_planned() {
    let folder = tempfile::tempdir().unwrap();
    let program = read_back(&lower(&methods(), &[&NPU, &CPU], folder.path()).unwrap());
    let (prefill, decode) = (
        program.method("prefill").unwrap(),
        program.method("decode").unwrap(),
    );
    assert!(
        prefill
            .delegates
            .iter()
            .map(|call| call.blob)
            .eq(decode.delegates.iter().map(|call| call.blob))
    );
    assert_eq!(decode.delegates[1].compile_specs[0].value, b"decode");
    let ends = prefill
        .inputs
        .iter()
        .chain(&prefill.outputs)
        .map(|&value| prefill.tensor(value).unwrap());
    assert!(
        ends.clone()
            .all(|tensor| tensor.storage == Storage::Unplanned)
    );
    assert!(
        ends.map(ToString::to_string)
            .eq(["i32[4]", "f32[1]", "u16[4, 2]", "u16[4, 2]"])
    );
    assert_eq!(prefill.arena_sizes, [64]);
}

#[test]
fn what_cannot_be_partitioned_is_explained() {
    let error = |methods: &[Graph], partitioners: &[&dyn Partitioner], cuts: &[&str]| {
        partition(methods, partitioners, cuts)
            .unwrap_err()
            .to_string()
    };
    assert_eq!(
        error(&methods(), &[&NPU, &TextBackend { id: "Gpu", ..NPU }], &[]),
        "no backend takes these nodes:
  `prefill`, node `rows`: gather giving u8(1e0, 0)[4, 2]; Npu: no kernel; Gpu: no kernel
  `decode`, node `rows`: gather giving u8(1e0, 0)[1, 2]; Npu: no kernel; Gpu: no kernel"
    );
    assert!(
        error(&methods(), &[&CPU], &["third"])
            .ends_with("`prefill` has no node `third` to cut after")
    );
    let other =
        parse("graph other {\nx = input : f32[1]\ny = relu(x) : f32[1]\nreturn y\n}").unwrap();
    let unlike = error(&[methods(), other].concat(), &[&NPU, &CPU], &[]);
    assert!(
        unlike.ends_with("`prefill` has [Cpu, Npu] and `other` has [Npu]"),
        "{unlike}"
    );
}

#[test]
fn emit_checks_what_backends_return() {
    let partitioned = partition(&methods(), &[&NPU, &CPU], &[]).unwrap();
    let emit_with = |edit: &dyn Fn(&mut Vec<Preprocessed>)| {
        let mut compiled = compile(&partitioned);
        compiled[0].named_data.push(("key".into(), "data".into()));
        edit(&mut compiled);
        emit(&partitioned, compiled)
    };
    assert_eq!(
        &*read_back(&emit_with(&|_| ()).unwrap())
            .named_data("key")
            .unwrap(),
        b"data"
    );
    let refused = |edit, reason| {
        assert!(
            emit_with(edit).unwrap_err().to_string().contains(reason),
            "{reason}"
        )
    };
    refused(&|shards| shards.truncate(1), "2 shards, but 1");
    refused(&|shards| shards.reverse(), "another backend");
    refused(
        &|shards| shards[1].methods.truncate(1),
        "one entry for each method",
    );
    refused(
        &|shards| shards[1].methods[0].output_order = vec![0, 0],
        "each output once",
    );
    refused(
        &|shards| shards[1].named_data = shards[0].named_data.clone(),
        "`key` of its named data is taken",
    );
}
