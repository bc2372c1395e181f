package dev.ptero

import java.util.logging.Logger

/** May be called on any thread. It must not call a model. */
public fun interface WarningListener {
    public fun onWarning(text: String)
}

/**
 * What went wrong without making a call fail, such as a restart of the DSP or an update that did not pass.
 * Logcat has each under the tag `ptero`. Those of a model's own loading are in [Model.warnings].
 */
public object Warnings {
    @Volatile
    @JvmStatic
    public var listener: WarningListener? = null

    /** Android sends this logger to logcat. */
    internal fun report(text: String) {
        Logger.getLogger("ptero").warning(text)
        listener?.onWarning(text)
    }
}
