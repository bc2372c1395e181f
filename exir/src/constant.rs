//! Constants, whose data is read only when it is needed.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use crate::{Element, Error, Tensor, TensorType};

type Loader = dyn Fn() -> Result<Arc<Tensor>, Error> + Send + Sync;
type RowReader = dyn Fn(&[usize]) -> Result<Vec<f32>, Error> + Send + Sync;

/// A handle to a constant tensor. Cloning is cheap.
///
/// A model's weights need not fit in memory, so a constant may be a recipe for its data, such as
/// "read this range of that file and rotate it", which runs at every [`load`](Self::load).
#[derive(Clone)]
pub struct Constant {
    ty: TensorType,
    loader: Arc<Loader>,
    file: Option<Arc<StoredFile>>,
    parts: Option<Arc<[Constant]>>,
    row_reader: Option<Arc<RowReader>>,
}

/// The tensor file that a constant reads.
pub(crate) struct StoredFile {
    pub path: PathBuf,
    pub checksum: u64,
}

impl Constant {
    /// A constant that stays in memory.
    pub fn new(tensor: Tensor) -> Self {
        let tensor = Arc::new(tensor);
        Self {
            ty: tensor.ty().clone(),
            loader: Arc::new(move || Ok(tensor.clone())),
            file: None,
            parts: None,
            row_reader: None,
        }
    }

    /// A constant that `load` produces each time it is needed.
    pub fn lazy(
        ty: TensorType,
        load: impl Fn() -> Result<Tensor, Error> + Send + Sync + 'static,
    ) -> Self {
        Self {
            ty,
            loader: Arc::new(move || load().map(Arc::new)),
            file: None,
            parts: None,
            row_reader: None,
        }
    }

    /// The same float table, of which `read` gives the rows with these indices. The executor then
    /// gathers from it without loading it.
    #[must_use]
    pub fn with_row_reader(
        self,
        read: impl Fn(&[usize]) -> Result<Vec<f32>, Error> + Send + Sync + 'static,
    ) -> Self {
        Self {
            row_reader: Some(Arc::new(read)),
            ..self
        }
    }

    pub(crate) fn row_reader(&self) -> Option<&RowReader> {
        self.row_reader.as_deref()
    }

    /// The rows of the float matrices `parts`, one part below the other. It remembers its
    /// [parts](Self::parts), so that a weight which is tied to others can be stored once.
    pub fn stacked(parts: &[Self]) -> Result<Self, Error> {
        let columns = parts.first().and_then(|part| part.ty.shape.last().copied());
        let mut rows = 0;
        for part in parts {
            match part.ty.shape[..] {
                [count, size] if Some(size) == columns => rows += count,
                _ => {
                    return Err(Error::DataMismatch {
                        ty: part.ty.clone(),
                    });
                }
            }
        }
        let shape = [rows, columns.unwrap_or(0)];
        let parts: Arc<[Self]> = parts.into();
        let sources = parts.clone();
        let load = move || {
            let mut values = Vec::with_capacity(shape[0] * shape[1]);
            for source in sources.iter() {
                values.extend_from_slice(&source.load()?.to_real());
            }
            Tensor::from_f32(shape, values)
        };
        Ok(Self {
            parts: Some(parts),
            ..Self::lazy(TensorType::new(Element::F32, shape), load)
        })
    }

    /// What this constant was [stacked](Self::stacked) from. It is empty for any other constant.
    pub fn parts(&self) -> &[Self] {
        self.parts.as_deref().unwrap_or_default()
    }

    pub(crate) fn stored_in(self, file: StoredFile) -> Self {
        Self {
            file: Some(Arc::new(file)),
            ..self
        }
    }

    pub(crate) fn file(&self) -> Option<&StoredFile> {
        self.file.as_deref()
    }

    /// A lazy constant of the same type, made by editing this one's real values.
    pub fn map(
        &self,
        edit: impl Fn(&mut [f32]) -> Result<(), Error> + Send + Sync + 'static,
    ) -> Self {
        let source = self.clone();
        Self::lazy(self.ty.clone(), move || {
            let mut values = source.load_real()?;
            edit(&mut values)?;
            Tensor::from_real(source.ty.clone(), values)
        })
    }

    /// The type, known without loading.
    pub fn ty(&self) -> &TensorType {
        &self.ty
    }

    /// The data.
    pub fn load(&self) -> Result<Arc<Tensor>, Error> {
        let tensor = (self.loader)()?;
        if tensor.ty() != &self.ty {
            return Err(Error::DataMismatch {
                ty: self.ty.clone(),
            });
        }
        Ok(tensor)
    }

    /// The real numbers that the data stands for.
    pub fn load_real(&self) -> Result<Vec<f32>, Error> {
        Ok(match Arc::try_unwrap(self.load()?) {
            Ok(tensor) => tensor.into_real(),
            Err(shared) => shared.to_real().into_owned(),
        })
    }
}

/// Handles are equal when one is a clone of the other.
impl PartialEq for Constant {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.loader, &other.loader)
    }
}

impl fmt::Debug for Constant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Constant({})", self.ty)
    }
}
