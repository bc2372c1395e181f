//! The kind of network that keeps no state, so that each call stands alone.

use ptero_exir::{Element, Tensor, execute_batch};
use ptero_problem::problem;
use ptero_quantizer::{Monitor, Override, Width};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sha2::{Digest, Sha256};

use crate::error::Error;
use crate::kind::{Calls, Case, Check, Context, Kind, Needs, Rows, Samples, Tailored};
use crate::log::Stage;
use crate::measure::{Measure, Tally};
use crate::network::{Method, Methods, Network, Sizes};
use crate::plan::Plan;
use crate::recipe::Quantization;
use crate::report::{CalibrationSummary, Report};
use crate::round_once::widen_inner_steps;
use crate::twin::Twin;
use crate::worker::Emulator;

/// One sample in so many is kept from calibration, for the quality check.
const HELD_OUT_EVERY: usize = 4;
/// The emulator makes one call, and up to so many if that seems to fail.
const EMULATOR_CALLS: usize = 6;
/// The samples that pass through the float graph together, so that each weight is read once.
const SAMPLES_AT_ONCE: usize = 16;

/// A network of one shape that keeps no state, such as an image classifier. Each of its outputs is
/// compared with the float network's by their cosine.
#[derive(Clone, Debug)]
pub struct Feedforward {
    network: Network,
    calibration: Vec<Vec<Tensor>>,
    held_out: Vec<Vec<Tensor>>,
    overrides: Vec<Override>,
}

impl Feedforward {
    /// Each of `samples` has the inputs of one call. A quarter of them are held out for the quality
    /// check, and the others are calibrated on.
    pub fn new(network: Network, samples: Vec<Vec<Tensor>>) -> Result<Self, Error> {
        let name = network.name();
        if network.inputs().any(|(role, _)| role.state().is_some()) {
            return Err(Error::Mismatch(problem!(
                "the network `{name}` keeps state"; "give it a `Kind` of its own"
            )));
        } else if network.results().next().is_none() {
            return Err(Error::Mismatch(problem!(
                "the network `{name}` has no output"
            )));
        } else if samples.len() < 2 {
            return Err(Error::Mismatch(problem!(
                "the network `{name}` has fewer than two samples";
                "give real inputs, of which some are calibrated on and the others check the result"
            )));
        }
        let mut calibration = Vec::new();
        let mut held_out = Vec::new();
        // A fixed stride would hold out one class of samples that come in turns.
        let period = HELD_OUT_EVERY * HELD_OUT_EVERY;
        for (index, sample) in samples.into_iter().enumerate() {
            check_sample(&network, &sample, index)?;
            match index % HELD_OUT_EVERY == index % period / HELD_OUT_EVERY {
                true => held_out.push(sample),
                false => calibration.push(sample),
            }
        }
        Ok(Self {
            network,
            calibration,
            held_out,
            overrides: Vec::new(),
        })
    }

    /// Sets the exceptions to any recipe that the network needs.
    pub fn with_overrides(self, overrides: Vec<Override>) -> Self {
        Self { overrides, ..self }
    }

    fn method(&self) -> &str {
        self.network.graph().name()
    }

    /// Inputs whose every element comes from another sample, so that the file can store them for
    /// `selftest` without giving a sample away.
    fn mixture(&self) -> Result<Vec<Tensor>, Error> {
        let samples = Vec::from_iter(self.held_out.iter().chain(&self.calibration));
        let digest = Sha256::digest(self.fingerprint());
        let mut random = ChaCha8Rng::from_seed(digest.into());
        let mut inputs = Vec::new();
        for (index, first) in samples[0].iter().enumerate() {
            let values = Vec::from_iter(samples.iter().map(|sample| sample[index].to_real()));
            let draw = |at: usize| values[random.random_range(0..values.len())][at];
            let mixed = (0..values[0].len()).map(draw);
            inputs.push(match first.ty().element {
                Element::I32 => {
                    Tensor::from_i32(first.shape(), mixed.map(|it| it as i32).collect())?
                }
                _ => Tensor::from_real(first.ty().clone(), mixed.collect())?,
            });
        }
        Ok(inputs)
    }
}

fn check_sample(network: &Network, sample: &[Tensor], index: usize) -> Result<(), Error> {
    let inputs = Vec::from_iter(network.inputs().map(|(_, id)| &network.graph()[id]));
    let given = sample.len();
    let wanted = inputs.len();
    if given != wanted {
        return Err(Error::Mismatch(problem!(
            "sample {index} has {given} tensors, but the network takes {wanted}"
        )));
    }
    for (tensor, input) in sample.iter().zip(inputs) {
        let name = &input.name;
        let given = tensor.ty();
        let wanted = &input.ty;
        if given != wanted {
            return Err(Error::Mismatch(problem!(
                "sample {index} has {given} for the input `{name}`, which takes {wanted}"
            )));
        } else if !tensor.to_real().iter().all(|value| value.is_finite()) {
            return Err(Error::Mismatch(problem!(
                "sample {index} has a value for the input `{name}` that is no finite number"
            )));
        }
    }
    Ok(())
}

/// One row for each output of each call.
fn rows(calls: Vec<Vec<Tensor>>) -> Rows {
    calls.into_iter().flatten().map(Tensor::into_real).collect()
}

impl Kind for Feedforward {
    fn network(&self) -> Result<Network, Error> {
        Ok(self.network.clone())
    }

    fn methods(&self) -> Methods {
        Methods::everywhere(vec![Method::new(self.method(), Sizes::new(), 1)])
    }

    fn measure(&self) -> Measure {
        Measure::Cosine
    }

    fn samples(&self, _: Context) -> Result<Samples, Error> {
        let count = self.calibration.len();
        Ok(Samples {
            network: self.network.clone(),
            batches: self.calibration.clone(),
            for_statistics: SAMPLES_AT_ONCE,
            for_gradients: SAMPLES_AT_ONCE,
            summary: CalibrationSummary::new(count, count, 0),
        })
    }

    fn fingerprint(&self) -> Vec<u8> {
        let mut hasher = Sha256::new();
        for tensor in self.calibration.iter().chain(&self.held_out).flatten() {
            hasher.update(bytemuck::cast_slice::<f32, u8>(&tensor.to_real()));
        }
        hasher.update(format!("{:?}", self.overrides));
        hasher.finalize().to_vec()
    }

    fn held_out_sample(&self, _: &Network) -> Result<(Sizes, Vec<Tensor>), Error> {
        Ok((Sizes::new(), self.held_out[0].clone()))
    }

    fn check<'a>(
        &'a self,
        context: Context,
        twin: Option<&Twin>,
        report: &mut Report,
    ) -> Result<Check<'a>, Error> {
        let mut float = Rows::new();
        let mut quantized = Rows::new();
        context.log.run(Stage::Check, || {
            for samples in self.held_out.chunks(SAMPLES_AT_ONCE) {
                float.extend(rows(execute_batch(self.network.graph(), samples.to_vec())?));
                if let Some(twin) = twin {
                    quantized.extend(rows(twin.call(self.method(), samples)?));
                }
            }
            Ok::<_, Error>(())
        })?;
        let mut tally = Tally::new(self.measure());
        for (expected, actual) in float.iter().zip(&quantized) {
            tally.add(expected, actual, None);
        }
        report.checked.extend(twin.map(|_| {
            let count = self.held_out.len();
            format!("The twin (the same network on a CPU) against the original, on {count} held-out samples")
        }));
        Ok(Check {
            ranges: vec![(0, tally)],
            cases: vec![Case {
                method: self.method().into(),
                position: None,
                float,
                twin: quantized,
                labels: Vec::new(),
                calls: Box::new(Independent(self)),
            }],
        })
    }

    fn overrides(&self, _: &Network, _: &Quantization) -> Vec<Override> {
        self.overrides.clone()
    }

    fn tailor(
        &self,
        _: Context,
        network: Network,
        recipe: &Quantization,
        _: &mut dyn Monitor,
    ) -> Result<Tailored, Error> {
        if recipe.config().activations == Width::U16 {
            return Ok(Tailored::new(network, self.overrides.clone()));
        }
        let (graph, mut overrides) = widen_inner_steps(network.graph())?;
        overrides.extend_from_slice(&self.overrides);
        Ok(Tailored::new(network.with_graph(graph)?, overrides))
    }

    fn may_use_cpu(&self) -> bool {
        true
    }

    fn needs(&self, _: &Plan) -> Needs {
        Needs {
            calibration_rows: self.calibration.len(),
            gradient_rows: SAMPLES_AT_ONCE,
            ..Needs::default()
        }
    }
}

/// A call for each held-out sample.
struct Independent<'a>(&'a Feedforward);

impl Calls for Independent<'_> {
    fn run(&self, emulator: &Emulator) -> Result<Rows, Error> {
        Ok(rows(emulator.call(&self.0.held_out[..1])?))
    }

    fn run_all(&self, emulator: &Emulator) -> Result<Option<Rows>, Error> {
        let samples = &self.0.held_out;
        let count = samples.len().min(EMULATOR_CALLS);
        Ok(Some(rows(emulator.call(&samples[..count])?)))
    }

    fn first_inputs(&self, _: &Network) -> Result<Vec<Tensor>, Error> {
        Ok(self.0.held_out[0].clone())
    }

    fn probe_inputs(&self, _: &Network) -> Result<Vec<Tensor>, Error> {
        self.0.mixture()
    }
}
