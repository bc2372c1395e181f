package dev.ptero

import java.util.concurrent.CancellationException

/** The steps from a catalog to a loaded model, in their order. */
public enum class Step {
    /** Another caller is at work on the same model. */
    WAIT,
    CATALOG,
    DOWNLOAD,
    VERIFY,
    SELFTEST,
    LOAD,

    /** The model has loaded, and files that it has replaced are removed. */
    CLEAN_UP,
}

/** How far a [RemoteModel] has come. The bytes count in [Step.DOWNLOAD] and [Step.VERIFY], and are 0 otherwise. */
public class Progress internal constructor(
    public val step: Step,
    /** The file's name in the catalog, in the steps that have one. */
    public val file: String?,
    public val bytes: Long,
    public val totalBytes: Long,
)

/** Is called on the thread that does the work. */
public fun interface ProgressListener {
    /** Returns whether to go on. `false` ends the call with a [CancellationException], and keeps what has been downloaded. */
    public fun onProgress(progress: Progress): Boolean
}

internal fun ProgressListener.report(
    step: Step,
    file: CatalogFile? = null,
    bytes: Long? = null,
) {
    val total = if (bytes == null) 0 else file?.bytes ?: 0
    if (!onProgress(Progress(step, file?.name, bytes ?: 0, total))) throw CancellationException("the caller cancelled the load")
}
