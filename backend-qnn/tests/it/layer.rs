//! One linear layer, quantized and compiled for a chip.

use ptero_backend_qnn::export::{Compiler, Options, rules};
use ptero_backend_qnn::{QnnBackend, Sdk, Soc};
use ptero_exir::{Builder, Constant, Data, Element, Tensor, WeightFormat, execute, lower};
use ptero_quantizer::{Config, Width, prepare};
use ptero_runtime::{Method, OwnedTensor, Program};

use crate::required;

pub struct Layer {
    pub program: Program,
    soc: Soc,
    input: Vec<u16>,
    exact: Vec<u16>,
}

impl Layer {
    pub fn compile(soc: Soc) -> Self {
        Self::try_compile(soc).unwrap_or_else(|error| panic!("{soc}: {error}"))
    }

    fn try_compile(soc: Soc) -> Result<Self, Box<dyn std::error::Error>> {
        let waves = |shape: [usize; 2]| {
            let values = (0..shape[0] * shape[1]).map(|n| (n as f32).sin());
            Tensor::from_f32(shape, values.collect())
        };
        let mut builder = Builder::new("forward");
        let x = builder.input("x", Element::F32, &[2, 64])?;
        let y = builder.linear("y", x, Constant::new(waves([32, 64])?))?;
        let (float, x) = (builder.finish(&[y])?, waves([2, 64])?);

        let mut config = Config::new(Width::U16, WeightFormat::Block { size: 32 });
        config.weights.push(WeightFormat::PerChannel { bits: 8 });
        let mut prepared = prepare(&float, &rules(soc), &config)?;
        prepared.calibrate(&[vec![x.clone()]], &mut ())?;
        let graphs = [prepared.convert()?];

        let work = tempfile::tempdir()?;
        let sdk = Sdk::find(Some(&required("QNN_SDK_ROOT")))?;
        let compiler = Compiler::new(&sdk, Options::new(soc))?;
        let program = Program::from_bytes(lower(&graphs, &[&compiler], work.path())?.to_vec()?)?;

        let input_type = graphs[0][graphs[0].inputs()[0]].ty.clone();
        let input = Tensor::from_real(input_type, x.to_real().into())?;
        let exact = execute(&graphs[0], vec![input.clone()])?;
        let (Data::U16(input), Data::U16(exact)) = (input.data(), exact[0].data()) else {
            return Err("the graph is not quantized to 16 bits".into());
        };
        Ok(Self {
            program,
            soc,
            input: input.to_vec(),
            exact: exact.to_vec(),
        })
    }

    pub fn load(&self, backend: &QnnBackend) -> Method {
        Method::load(&self.program, "forward", &[backend])
            .unwrap_or_else(|error| panic!("{}: {error}", self.soc))
    }

    /// Holds what `method` computes against exact arithmetic.
    pub fn check(&self, method: &mut Method) {
        let outputs = method
            .run(&[OwnedTensor::new([2, 64], &self.input).unwrap()])
            .unwrap_or_else(|error| panic!("{}: {error}", self.soc));
        let codes = outputs[0].as_slice::<u16>().unwrap();
        assert_eq!(codes.len(), self.exact.len());
        let gaps = codes.iter().zip(&self.exact).map(|(a, b)| a.abs_diff(*b));
        assert!(gaps.max() <= Some(16), "{}", self.soc);
    }
}
