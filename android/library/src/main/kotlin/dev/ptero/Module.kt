package dev.ptero

import java.io.File
import java.nio.ByteBuffer
import java.nio.ByteOrder

/**
 * An input or an output of a [Module], in row-major order.
 *
 * [dtype] is `f32`, `f64`, `f16`, `bf16`, `i8` to `i64`, `u8` to `u64`, or `bool`, and [bytes] are little-endian.
 */
public class Tensor(
    public val dtype: String,
    public val shape: IntArray,
    public val bytes: ByteArray,
) {
    public constructor(shape: IntArray, values: FloatArray) : this("f32", shape, fill(4 * values.size) { asFloatBuffer().put(values) })

    public constructor(shape: IntArray, values: IntArray) : this("i32", shape, fill(4 * values.size) { asIntBuffer().put(values) })

    public constructor(shape: IntArray, values: LongArray) : this("i64", shape, fill(8 * values.size) { asLongBuffer().put(values) })

    public fun toFloatArray(): FloatArray = FloatArray(bytes.size / 4).also { read("f32").asFloatBuffer().get(it) }

    public fun toIntArray(): IntArray = IntArray(bytes.size / 4).also { read("i32").asIntBuffer().get(it) }

    public fun toLongArray(): LongArray = LongArray(bytes.size / 8).also { read("i64").asLongBuffer().get(it) }

    private fun read(wanted: String): ByteBuffer {
        if (dtype != wanted) throw InvalidOptionException("the tensor holds $dtype, not $wanted")
        return ByteBuffer.wrap(bytes).order(ByteOrder.LITTLE_ENDIAN)
    }
}

private fun describe(
    tensor: Tensor,
    bytes: Long,
): Json = mapOf("dtype" to tensor.dtype, "shape" to tensor.shape.toList(), "bytes" to bytes)

private fun fill(
    size: Int,
    write: ByteBuffer.() -> Unit,
): ByteArray {
    val buffer = ByteBuffer.allocate(size).order(ByteOrder.LITTLE_ENDIAN)
    buffer.write()
    return buffer.array()
}

/**
 * Any `.pte` file, whose methods take and give tensors.
 *
 * Any thread may use it, and calls take turns. They block, so keep them off the main thread.
 */
public class Module private constructor(
    json: Json,
) : AutoCloseable {
    private val handle = json["handle"] as Long

    public val backend: Backend = backendNamed(json.text("backend"))

    /** The names of the methods that compute something. */
    public val methods: List<String> = json.list("methods").map { it as String }

    /** What the checks before loading found. */
    public val warnings: List<String> = json.list("warnings").map { it as String }

    /** Runs [method], or else `forward` or the only one. Floats go in and come out as floats, even where it works on integer codes. */
    @JvmOverloads
    public fun call(
        inputs: List<Tensor>,
        method: String? = null,
    ): List<Tensor> {
        val held = mutableListOf<Long>()
        try {
            inputs.mapTo(held) { Native.storeBytes(it.bytes) }
            val given = inputs.zip(held, ::describe)
            val reply = Native.call("call_module", "module" to handle, "method" to method, "inputs" to given)
            val outputs = (reply as List<*>).map { it as Json }
            outputs.mapTo(held) { it["bytes"] as Long }
            return outputs.map { output ->
                val shape = output.list("shape").map { (it as Long).toInt() }
                val bytes = Native.loadBytes(output["bytes"] as Long) ?: throw PteroException("an output is too large for an array")
                Tensor(output.text("dtype"), shape.toIntArray(), bytes)
            }
        } finally {
            held.forEach(Native::free)
        }
    }

    /** Releases the module, once a call that is under way has ended. */
    override fun close(): Unit = Native.free(handle)

    public companion object {
        /** Opens [file] on the backend that it was made for. */
        @JvmStatic
        @JvmOverloads
        public fun load(
            file: File,
            options: LoadOptions = LoadOptions(),
        ): Module {
            DspLibraries.prepare(file, options.values["qnn_sdk"] as String?)
            return Module(Native.call("load_module", "path" to file.path, "options" to options.values) as Json)
        }
    }
}
