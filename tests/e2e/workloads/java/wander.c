#include <jni.h>

static __attribute__((noinline)) void call_back(JNIEnv *env, jclass class, jint depth)
{
    jmethodID walk = (*env)->GetStaticMethodID(env, class, "walk", "(I)V");
    (*env)->CallStaticVoidMethod(env, class, walk, depth);
    (*env)->ExceptionCheck(env);
}

JNIEXPORT void JNICALL Java_Wander_throughC(JNIEnv *env, jclass class, jint depth)
{
    call_back(env, class, depth);
    (*env)->ExceptionCheck(env);
}
