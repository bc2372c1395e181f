//! Holds an encoder's twin against its float network, and plans the emulator's calls.

use std::collections::BTreeMap;

use ptero_exir::{Tensor, execute_batch};
use ptero_pipeline::mask::{HIDDEN_EXACTLY, HIDDEN_IN_CODES};
use ptero_pipeline::{
    Budget, Calls, Case, Check, Context, Emulator, EncoderReport, Error, Measure, Network, Report,
    Rows, Tally, Twin,
};
use ptero_runner_llama::{EncoderHead, EncoderTask};

use crate::inputs::Call;
use crate::kind::TextEncoder;
use crate::lengths::method_name;

const HELD_OUT_TOKENS: Budget = Budget {
    weight_reads: 5e10,
    least: 1024,
};
const MOST_HELD_OUT_TOKENS: usize = 6144;
/// The calls that pass through the float graph together, so that each weight is read once.
const CALLS_AT_ONCE: usize = 4;
/// Texts of at least so many tokens are a range of their own, which must meet the limit too.
const RANGES: [usize; 4] = [0, 16, 128, 512];

/// A call with the rows that each form of the network gave.
struct Compared {
    call: Call,
    inputs: Vec<Tensor>,
    float: Vec<f32>,
    twin: Option<Vec<f32>>,
}

pub(crate) fn check<'a>(
    encoder: &'a TextEncoder,
    context: Context,
    twin: Option<&Twin>,
    report: &mut Report,
) -> Result<Check<'a>, Error> {
    let TextEncoder {
        model,
        lengths,
        texts,
        ..
    } = encoder;
    let head = model.compared_head()?;
    let is_for_npu = context.plan.npu().is_some();
    let mut compared = Vec::new();
    let mut cases = Vec::new();
    for (index, &len) in lengths.in_program(twin.is_none()).iter().enumerate() {
        let found = compare(encoder, twin, &[call_for_method(encoder, index, len)?])?.remove(0);
        let results = |rows: &Vec<f32>| found.call.results(&head, rows);
        cases.push(Case {
            method: method_name(len),
            position: None,
            float: results(&found.float),
            twin: found.twin.as_ref().map(results).unwrap_or_default(),
            labels: Vec::new(),
            calls: Box::new(OneCall {
                call: found.call.clone(),
                inputs: found.inputs.clone(),
                head: head.clone(),
            }),
        });
        compared.push(found);
    }
    if twin.is_some() {
        let tokens = context
            .plan
            .size()
            .affordable(HELD_OUT_TOKENS, MOST_HELD_OUT_TOKENS);
        let len = lengths.for_samples();
        let calls = Call::packed(
            &model.varied(&texts.held_out, tokens, len)?,
            len,
            model.config.causal,
        );
        for (index, group) in calls.chunks(CALLS_AT_ONCE).enumerate() {
            context
                .log
                .progress((index * CALLS_AT_ONCE) as f64 / calls.len() as f64);
            compared.extend(compare(encoder, twin, group)?);
        }
    }

    let mut summary = EncoderReport::new(
        model.config.clone(),
        lengths.in_program(is_for_npu).to_vec(),
    );
    let mut ranges = BTreeMap::new();
    for (tokens, float, twin) in each_text(&head, &compared) {
        let start = RANGES
            .into_iter()
            .rfind(|&start| start <= tokens)
            .unwrap_or(0);
        let tally = ranges
            .entry(start)
            .or_insert_with(|| Tally::new(Measure::Cosine));
        tally.add(&float, &twin, None);
        summary.texts += 1;
    }
    if model.config.task == EncoderTask::Rerank {
        let scores = each_text(&model.head()?, &compared).into_iter();
        let differences = scores.map(|(_, float, twin)| f64::from((float[0] - twin[0]).abs()));
        summary.score_difference = differences.reduce(f64::max);
    }
    report.checked.extend(twin.map(|_| format!(
        "The twin (the same network on a CPU) against the original, on {} held-out texts in many scripts, from one word to {} tokens",
        summary.texts,
        lengths.longest()
    )));
    report
        .not_checked
        .push("Your own texts: the check uses a built-in mix".into());
    report.encoder = Some(summary);
    Ok(Check {
        ranges: ranges.into_iter().collect(),
        cases,
    })
}

/// The longest method gets a text that fills it. The others get several texts and some padding.
fn call_for_method(encoder: &TextEncoder, index: usize, len: usize) -> Result<Call, Error> {
    const LEAST_ROOM: usize = 8;
    let TextEncoder {
        model,
        lengths,
        texts,
        ..
    } = encoder;
    let rooms = match len == lengths.longest() || len / 4 < LEAST_ROOM {
        true => vec![len],
        false => vec![len / 4, len * 5 / 8],
    };
    let rooms = rooms.into_iter().enumerate();
    let sample = |(at, room)| model.sample(&texts.held_out, 2 * index + at, room, room);
    Ok(Call {
        texts: rooms.map(sample).collect::<Result<_, _>>()?,
        len,
        causal: model.config.causal,
    })
}

/// Makes `calls`, which have one length.
fn compare(
    encoder: &TextEncoder,
    twin: Option<&Twin>,
    calls: &[Call],
) -> Result<Vec<Compared>, Error> {
    let len = calls[0].len;
    let network = encoder.model.body.network(len)?;
    let inputs = |hidden| {
        calls
            .iter()
            .map(|call| call.inputs(&network, hidden))
            .collect::<Result<Vec<_>, _>>()
    };
    let float = execute_batch(network.graph(), inputs(HIDDEN_EXACTLY)?)?;
    let inputs = inputs(HIDDEN_IN_CODES)?;
    let twin = twin
        .map(|twin| twin.call(&method_name(len), &inputs))
        .transpose()?;
    let mut twin = twin.into_iter().flatten();
    let compared = |((call, inputs), float): ((&Call, _), _)| Compared {
        call: call.clone(),
        inputs,
        float: hidden_rows(float),
        twin: twin.next().map(hidden_rows),
    };
    Ok(calls.iter().zip(inputs).zip(float).map(compared).collect())
}

fn hidden_rows(mut outputs: Vec<Tensor>) -> Vec<f32> {
    outputs.remove(0).into_real()
}

/// The tokens of each text that the twin ran, the float network's result, and the twin's.
fn each_text(head: &EncoderHead, compared: &[Compared]) -> Vec<(usize, Vec<f32>, Vec<f32>)> {
    let mut all = Vec::new();
    for Compared {
        call, float, twin, ..
    } in compared
    {
        let twin = twin.iter().flat_map(|rows| call.results(head, rows));
        for ((text, float), twin) in call.texts.iter().zip(call.results(head, float)).zip(twin) {
            all.push((text.ids.len(), float, twin));
        }
    }
    all
}

struct OneCall {
    call: Call,
    inputs: Vec<Tensor>,
    head: EncoderHead,
}

impl Calls for OneCall {
    fn run(&self, emulator: &Emulator) -> Result<Rows, Error> {
        let outputs = emulator.call(std::slice::from_ref(&self.inputs))?.remove(0);
        Ok(self.call.results(&self.head, &hidden_rows(outputs)))
    }

    fn first_inputs(&self, _: &Network) -> Result<Vec<Tensor>, Error> {
        Ok(self.inputs.clone())
    }
}
