//! Lists what a `.pte` file holds.
//!
//! ```text
//! cargo run -p ptero-program-schema --example list_methods -- model.pte
//! ```

use std::process::ExitCode;

use ptero_program_schema::{ExecutionPlan, Program, Value};

fn main() -> ExitCode {
    let Some(path) = std::env::args_os().nth(1) else {
        eprintln!("usage: list_methods FILE.pte");
        return ExitCode::from(2);
    };
    let program = match Program::open_unverified(path) {
        Ok(program) => program,
        Err(error) => {
            eprintln!("error: {error}");
            return ExitCode::FAILURE;
        }
    };
    for method in program.methods() {
        let (inputs, outputs) = (
            describe(method, &method.inputs),
            describe(method, &method.outputs),
        );
        println!("{}({inputs}) -> {outputs}", method.name);
        for delegate in &method.delegates {
            println!(
                "    delegate {}, {} bytes",
                delegate.id,
                program.data(delegate.blob).len()
            );
        }
        for operator in &method.operators {
            println!("    operator {operator}");
        }
    }
    for key in program.named_data_keys() {
        println!("named data {key}");
    }
    ExitCode::SUCCESS
}

fn describe(method: &ExecutionPlan, values: &[usize]) -> String {
    let describe = |&index: &usize| match &method.values[index] {
        Value::Tensor(tensor) => tensor.to_string(),
        other => format!("{other:?}"),
    };
    values.iter().map(describe).collect::<Vec<_>>().join(", ")
}
