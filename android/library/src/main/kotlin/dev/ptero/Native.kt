package dev.ptero

import java.util.function.Predicate

internal typealias Json = Map<*, *>

internal fun Json.text(key: String): String = this[key] as String

internal fun Json.int(key: String): Int = (this[key] as Number).toInt()

internal fun Json.double(key: String): Double = (this[key] as Number?)?.toDouble() ?: Double.NaN

internal fun Json.list(key: String): List<*> = this[key] as List<*>? ?: emptyList<Any>()

/** The bridge to `libptero_jni.so`. */
internal object Native {
    private val loadFailure: UnsatisfiedLinkError? =
        try {
            System.loadLibrary("ptero_jni")
            null
        } catch (error: UnsatisfiedLinkError) {
            error
        }

    val isAvailable: Boolean get() = loadFailure == null

    private external fun invoke(
        request: Any,
        listener: Predicate<Any>?,
    ): Any

    external fun storeBytes(bytes: ByteArray): Long

    external fun loadBytes(handle: Long): ByteArray?

    fun call(
        request: String,
        vararg arguments: Pair<String, Any?>,
        listener: TokenListener? = null,
    ): Any? {
        if (loadFailure != null) {
            throw UnsupportedDeviceException("ptero's native library does not load; it needs arm64-v8a and Android 11")
                .apply { initCause(loadFailure) }
        }
        val tokens = listener?.let { Predicate<Any> { token -> listener.onToken(Token(token as Json)) } }
        val reply = invoke(mapOf("request" to request, *arguments), tokens) as Json
        // The native library has logged them.
        reply.list("warnings").forEach { Warnings.listener?.onWarning(it as String) }
        val kind = reply["error"] ?: return reply["value"]
        val message = reply.text("message")
        val failure =
            when (kind) {
                "file" -> ModelFileException(message)
                "device" -> UnsupportedDeviceException(message)
                "context" -> ContextExceededException(message)
                "option" -> InvalidOptionException(message)
                "schema" -> SchemaException(message)
                "state" -> SavedStateException(message)
                "closed" -> throw ClosedException("the model or the conversation has been closed")
                else -> PteroException(message)
            }
        failure.fix = reply["fix"] as String?
        throw failure
    }

    /** Moves native bytes into an array. */
    fun takeBytes(handle: Long): ByteArray =
        try {
            loadBytes(handle) ?: throw PteroException("a result is too large for an array")
        } finally {
            free(handle)
        }

    fun parseJson(text: String): Any? = call("parse_json", "text" to text)

    fun free(handle: Long) {
        call("free", "handle" to handle)
    }
}
