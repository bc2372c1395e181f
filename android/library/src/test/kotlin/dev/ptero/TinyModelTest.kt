package dev.ptero

import kotlinx.coroutines.flow.toList
import kotlinx.coroutines.runBlocking
import org.junit.Assert.assertEquals
import org.junit.Assert.assertFalse
import org.junit.Assert.assertNull
import org.junit.Assert.assertThrows
import org.junit.Assert.assertTrue
import org.junit.Test
import java.io.File
import java.util.concurrent.CountDownLatch
import java.util.concurrent.Executors

inline fun <reified T : Throwable> assertFails(
    says: String,
    crossinline work: () -> Unit,
): T = assertThrows(T::class.java) { work() }.also { assertTrue(it.message, says in it.message!!) }

/** With `m.pte`, which the emulator can load, and its twin in the working folder. */
class TinyModelTest {
    private val npuFile = File("m.pte")
    private val twinFile = File("m.cpu.pte")
    private val options = GenerationOptions().temperature(0.0).maxTokens(6).set("ignore_eos", true)

    @Test
    fun aQnnFileRunsOnTheEmulatorAndGivesItsTwinsTokens() {
        val expected = Model.load(twinFile).use { it.complete("the cat", options).tokenIds }
        Model.loadNpuElseTwin(npuFile, options = LoadOptions().threads(1)).use { model ->
            assertEquals(Backend.EMULATOR to null, model.backend to model.npuFailure)
            assertEquals(emptyList<String>(), model.warnings)
            assertEquals(6, expected.size)
            assertEquals(expected, runBlocking { model.streamCompletion("the cat", options).toList() }.map { it.id })
        }
    }

    @Test
    fun aModuleCallsAMethodOnTensors() {
        Module.load(twinFile).use { module ->
            assertEquals(Backend.CPU, module.backend)
            assertTrue("kv_forward" in module.methods)
            assertEquals(listOf(128L), module.call(emptyList(), "get_max_context_len")[0].toLongArray().toList())
            val floats = Tensor(intArrayOf(2), floatArrayOf(1.5f, -2f))
            assertEquals(listOf(1.5f, -2f), floats.toFloatArray().toList())
            assertFails<InvalidOptionException>("got 1") { module.call(listOf(floats), "kv_forward") }
            assertFails<InvalidOptionException>("takes 12 bytes") { module.call(listOf(Tensor("f32", intArrayOf(3), floats.bytes))) }
        }
    }

    @Test
    fun speculationSavesCallsAndChangesNoAnswer() {
        val plain = Model.load(twinFile, LoadOptions().draftModel(twinFile).withoutSpeculation()).use { it.complete("the cat", options) }
        assertEquals(0, plain.acceptedTokens)
        val drafted = Model.load(twinFile, LoadOptions().speculateByLookup().draftModel(twinFile)).use { it.complete("the cat", options) }
        assertEquals(plain.tokenIds, drafted.tokenIds)
        assertTrue(drafted.acceptedTokens > 0)
        assertFails<InvalidOptionException>("colour") { Model.load(twinFile, LoadOptions().set("colour", 1)) }
    }

    @Test
    fun aCompletionKeepsItsReasoningAndHasNotes() {
        Model.load(twinFile).use { model ->
            val answer = model.complete("the cat<think>", options.regex("a</think>b").maxTokens(20).reasoningEffort("low"))
            assertEquals("a</think>b" to "", answer.text to answer.reasoning)
            assertTrue("${answer.notes}", answer.notes.any { "reasoning_effort" in it })
            val first = model.complete("the cat", options).tokenIds.first()
            assertEquals(emptyList<Int>(), model.complete("the cat", options.stopTokenIds(first)).tokenIds)
        }
    }

    @Test
    fun theSelftestPassesOnBoth() {
        for (outcome in listOf(npuFile, twinFile).map { Model.selftest(it) }) {
            assertTrue("${outcome.failures}", outcome.ok && outcome.kl < 0.01 && outcome.top1 > 0.9)
        }
    }

    @Test
    fun theTwinIsChosenOnlyWhenAskedForAndSaysWhy() {
        val noLibraries = LoadOptions().qnnLibraries(File("nowhere")).performance(Performance.SUSTAINED_HIGH)
        assertFails<UnsupportedDeviceException>("nowhere") { Model.load(npuFile, noLibraries) }
        Model.loadNpuElseTwin(npuFile, options = noLibraries).use { model ->
            assertEquals(Backend.CPU, model.backend)
            assertTrue(model.backendReason, "nowhere" in model.backendReason && model.npuFailure is UnsupportedDeviceException)
        }
        val neither = assertFails<ModelFileException>("absent.cpu.pte") { Model.loadNpuElseTwin(File("absent.pte")) }
        assertTrue("absent.pte" in neither.suppressed.single().message!!)
    }

    @Test
    fun eachFailureHasItsType() {
        val damaged = File("damaged 🦖.pte")
        damaged.writeBytes(npuFile.readBytes().also { it[it.size / 2]++ })
        assertFails<ModelFileException>("🦖.pte: the program is damaged") { Model.load(damaged) }
        Model.load(twinFile).use { model ->
            val chat = model.conversation()
            val overflow = assertFails<ContextExceededException>("${model.contextLength}") { chat.send("q ".repeat(500)) }
            assertTrue(overflow.fix, overflow.fix!!.startsWith("shorten the prompt"))
            assertFails<ContextExceededException>("context") { runBlocking { chat.stream("q ".repeat(500)).toList() } }
            val loop = mutableListOf<Any>().apply { add(this) }
            for ((wrong, says) in listOf(
                options.topP(7.0) to "top_p",
                options.temperature(Double.NaN) to "NaN",
                options.set("colour", 1) to "colour",
                options.set("stop", twinFile) to "no map, list",
                options.set("stop", loop) to "nest",
            )) {
                assertFails<InvalidOptionException>(says) { chat.send("Hi", wrong) }
            }
            assertEquals(emptyList<Message>(), chat.messages)
        }
    }

    @Test
    fun aListenerMayStopCancelOrThrow() {
        Model.load(twinFile).use { model ->
            val chat = model.conversation()
            assertEquals(Stop.CANCELLED, chat.send("a", options) { false }.stop)
            assertEquals(Stop.CANCELLED, chat.send("a", options) { true.also { chat.cancel() } }.stop)
            assertEquals(Stop.MAX_NEW_TOKENS, model.complete("a", options) { true.also { chat.cancel() } }.stop)
            assertFails<ArithmeticException>("mine") { model.complete("a", options) { throw ArithmeticException("mine") } }
            assertFails<IllegalStateException>("must not call") { model.complete("a", options) { model.countTokens("a") > 0 } }
            assertEquals(Stop.MAX_NEW_TOKENS, model.complete("a", options).stop)
        }
    }

    @Test
    fun everyUseOfAClosedModelThrows() {
        val model = Model.load(twinFile)
        val (chat, closedChat) = model.conversation() to model.conversation().apply { close() }
        assertFails<ClosedException>("closed") { closedChat.send("a") }
        assertEquals(Stop.CANCELLED, chat.send("a", options) { true.also { model.close() } }.stop)
        model.close()
        listOf<() -> Any>(
            { model.complete("a") },
            { model.countTokens("a") },
            { model.conversation() },
            { model.restoreConversation(File("none")) },
            { chat.send("a") },
            { runBlocking { chat.stream("a").toList() } },
            { chat.countTokens() },
            { chat.add(Message.user("a")) },
            { chat.save(File("none")) },
            { chat.reset() },
        ).forEach { use -> assertFails<ClosedException>("closed") { use() } }
    }

    @Test
    fun threadsShareAModelUntilAnotherClosesIt() {
        val model = Model.load(twinFile)
        val expected = model.complete("the cat", options).tokenIds
        val (threads, answers) = Executors.newFixedThreadPool(3) to CountDownLatch(12)
        val outcomes =
            List(3) {
                threads.submit {
                    assertFails<ClosedException>("closed") {
                        while (true) {
                            val answer =
                                try {
                                    model.complete("the cat", options)
                                } finally {
                                    answers.countDown()
                                }
                            assertTrue(answer.stop == Stop.CANCELLED || answer.tokenIds == expected)
                        }
                    }
                }
            }
        answers.await()
        model.close()
        threads.shutdown()
        outcomes.forEach { it.get() }
    }

    @Test
    fun aChipKnowsWhichFilesFitIt() {
        val chip = Chip.named("Snapdragon 8 Gen 3")
        assertEquals(listOf("SM8650", 75, 8), listOf(chip.name, chip.generation, chip.vtcmMegabytes))
        assertTrue(chip.fit("SM8550", "2.51.0").fits)
        assertTrue(chip.fit("SM8750").run { !fits && "v79" in reason })
        assertTrue(chip.fit("SM8650", "2.99.0").run { !fits && "qnn-runtime 2.99.0" in reason })
        assertEquals("SM8550", chip.bestOf(listOf("SM8750", "SM8550", "SM7675", "SM8450")))
        assertNull(Chip.named("SM8635").bestOf(listOf("SM8550")))
        assertFails<InvalidOptionException>("Tensor") { chip.fit("Tensor") }
        assertNull(Device.chip)
        assertFalse(Device.fit("SM8650").fits)
    }
}
